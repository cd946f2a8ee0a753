package contract

import (
	"bytes"
	"testing"
	"time"

	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

// The room for private data in a REP and in a REJ.
const replyRoom, rejectRoom = 196, 148

type signallingClause struct {
	name  string
	check func(*meeting)
}

// signallingClauses is the contract of a signalling.Signaller.
var signallingClauses = []signallingClause{
	{"a connection is made, carries data and is closed", wholeLife},
	{"a REQ's private data has a limit", requestDataIsLimited},
	{"data establishes without the RTU", dataEstablishes},
	{"a REJ gives its reason", rejections},
	{"a request waits without a REJ", requestsWait},
	{"a request that was given up is not offered", requestsGivenUp},
	{"requests beyond the backlog come with their resends", beyondTheBacklog},
	{"a release during set-up is a REJ", releaseRejects},
	{"a release after it is a DREQ or a DREP", releaseDisconnects},
	{"two DREQs can cross", disconnectsCross},
	{"a queue pair that is offered again ends its old connection", staleConnection},
}

// lossClauses is the rest of it, which takes minutes and a wire that can be cut.
var lossClauses = []signallingClause{
	{"a lost REQ, REP or RTU is made good", lossesAreResent},
	{"an unanswered REQ fails", unansweredRequest},
	{"an unanswered REP fails", unansweredReply},
	{"an unanswered DREQ disconnects", unansweredDisconnect},
}

func runSignalling(t *testing.T, clauses []signallingClause, meet func(*testing.T) *meeting) {
	t.Helper()
	for _, c := range clauses {
		t.Run(c.name, func(t *testing.T) { c.check(meet(t)) })
	}
}

func wholeLife(m *meeting) {
	a, b := m.a, m.b
	active := a.dial(b.here)
	request := b.expect(signalling.Requested)
	if request.From.Addr() != a.address || !request.SRQ || !isPadded(request.PrivateData, "req", m.requestRoom) {
		m.Errorf("request: %+v", request)
	}
	if attr, err := a.QPAttr(active.id, verbs.StateRTR); err == nil {
		m.Errorf("RTR is known before the REP: %+v", attr)
	}
	passive := b.accept(request)
	if rts := b.attr(passive.id, verbs.StateRTS); rts.AckTimeout != ackTimeout || rts.RetryCount != 6 || rts.RNRRetry != 5 {
		m.Errorf("the acceptor's RTS %+v", rts)
	}
	if reply := a.expect(signalling.Replied); reply.ID != active.id || reply.SRQ || !isPadded(reply.PrivateData, "rep", replyRoom) {
		m.Errorf("reply: %+v", reply)
	}
	rtr, rts := a.attr(active.id, verbs.StateRTR), a.attr(active.id, verbs.StateRTS)
	if rtr.Path.TrafficClass != dscp<<2 || rts.AckTimeout != ackTimeout || rts.RetryCount != 6 || rts.RNRRetry != 4 {
		m.Errorf("RTR %+v, RTS %+v", rtr, rts)
	}
	a.start(active)
	m.must(a.Establish(active.id))
	b.expect(signalling.Established)

	buf, message := b.rig.offer(passive.qp, 1, 100), a.rig.request(2, 4, false)
	a.rig.send(active.qp, message)
	if got := buf[:b.rig.expect(passive.qp, 1, verbs.StatusSuccess).Len]; !bytes.Equal(got, message.Buf) {
		m.Errorf("received %v, want %v", got, message.Buf)
	}

	defer m.willSend(1, stats.DREP)()
	m.must(a.Disconnect(active.id))
	b.expect(signalling.Disconnected)
	m.must(b.Disconnect(passive.id), b.Disconnect(passive.id))
	a.expect(signalling.Disconnected)
	m.must(a.Disconnect(active.id))
	m.hearNothing(true)
	a.Release(active.id)
	b.Release(passive.id)
	if got := a.counted() + " | " + b.counted(); got != ">req <rep >rtu >dreq <drep | <req >rep <rtu <dreq >drep" {
		m.Errorf("counted %s", got)
	}
}

func requestDataIsLimited(m *meeting) {
	data, qpn := bytes.Repeat([]byte{0xa5}, m.requestRoom+1), m.a.newQP().QPN()
	if m.a.Connect(m.a.resolve(m.b.here), signalling.Params{QPN: qpn, PrivateData: data}) == nil {
		m.Fatalf("%d bytes were taken", len(data))
	}
	m.must(m.a.Connect(m.a.resolve(m.b.here), signalling.Params{QPN: qpn, PrivateData: data[1:]}))
	if request := m.b.expect(signalling.Requested); !bytes.Equal(request.PrivateData, data[1:]) {
		m.Errorf("request: %+v", request)
	}
}

func dataEstablishes(m *meeting) {
	active, passive := m.reply()
	m.must(m.b.NotifyData(passive.id), m.a.Establish(active.id), m.b.NotifyData(passive.id))
	if m.confirmsData {
		m.b.expect(signalling.Established)
	}
	m.hearNothing(true)
	m.b.Release(passive.id)
	m.a.expect(signalling.Disconnected)
}

func rejections(m *meeting) {
	m.a.dial(m.b.here)
	m.must(m.b.Reject(m.b.expect(signalling.Requested).ID, []byte("limit")))
	if event := m.a.expectRejection(signalling.RejectConsumer); !isPadded(event.PrivateData, "limit", rejectRoom) {
		m.Errorf("got %+v", event)
	}

	active, _ := m.reply()
	m.must(m.a.Reject(active.id, []byte("mtu")))
	if event := m.b.expectRejection(signalling.RejectConsumer); !isPadded(event.PrivateData, "mtu", rejectRoom) {
		m.Errorf("got %+v", event)
	}

	m.a.dial(m.b.nobody)
	m.wait(silence)
	m.b.poll(true) // our own CM does this itself
	m.a.expectRejection(signalling.RejectNoListener)
}

func requestsWait(m *meeting) {
	defer m.willSend(0, stats.REJ)()
	m.a.dial(m.b.here)
	m.b.rig.await("wake-up for the request", m.b.hasRequest)
	m.hearNothing(false)
	first := m.b.expect(signalling.Requested)
	m.b.Abandon(first.ID)
	if m.b.Deadline().IsZero() == m.holdsRequests {
		m.Errorf("the deadline for the abandoned request is %v", m.b.Deadline())
	}
	m.hearNothing(false)
	again := m.b.expect(signalling.Requested)
	if again.ID == first.ID || !isPadded(again.PrivateData, "req", m.requestRoom) {
		m.Errorf("offered again as %+v", again)
	}
	m.b.accept(again)
	m.a.expect(signalling.Replied)
}

func requestsGivenUp(m *meeting) {
	abandoned := m.a.dial(m.b.here)
	m.b.Abandon(m.b.expect(signalling.Requested).ID)
	unread := m.a.dial(m.b.here)
	m.b.rig.await("wake-up for the request", m.b.hasRequest)
	m.a.Release(abandoned.id)
	m.a.Release(unread.id)
	m.hearNothing(false)
	m.hearNothing(true)
	if !m.b.Deadline().IsZero() {
		m.Error("a request is still held")
	}
}

func beyondTheBacklog(m *meeting) {
	defer m.willSend(0, stats.REJ)()
	start := m.now()
	for range backlog + 1 {
		m.a.dial(m.b.here)
	}
	m.hearNothing(false)
	for range backlog + 1 {
		m.b.expect(signalling.Requested)
	}
	if took := m.now().Sub(start); took < 4*time.Second {
		m.Errorf("all came within %v, sooner than a resend", took)
	}
}

func releaseRejects(m *meeting) {
	m.a.dial(m.b.here)
	m.b.Release(m.b.expect(signalling.Requested).ID)
	m.a.expectRejection(signalling.RejectConsumer)

	active, _ := m.reply()
	m.a.Release(active.id)
	m.b.expectRejection(signalling.RejectConsumer)

	_, passive := m.reply()
	m.b.Release(passive.id)
	m.a.expectRejection(signalling.RejectConsumer)
}

func releaseDisconnects(m *meeting) {
	active, passive := m.establish()
	m.must(m.a.Disconnect(active.id))
	m.b.expect(signalling.Disconnected)
	m.b.Release(passive.id)
	m.a.expect(signalling.Disconnected)

	active, passive = m.establish()
	m.a.Release(active.id)
	m.b.expect(signalling.Disconnected)
	m.must(m.b.Disconnect(passive.id))
	m.hearNothing(true) // of the DREP, since its ID is released

	m.establish()
	m.must(m.b.Close())
	m.a.expect(signalling.Disconnected)
}

func disconnectsCross(m *meeting) {
	active, passive := m.establish()
	m.must(m.a.Disconnect(active.id), m.b.Disconnect(passive.id))
	m.a.expect(signalling.Disconnected)
	m.b.expect(signalling.Disconnected)
	m.hearNothing(true)
}

func staleConnection(m *meeting) {
	old, _ := m.establish()
	again := m.a.resolve(m.b.here)
	m.must(m.a.Connect(again, signalling.Params{QPN: old.qp.QPN()}))
	m.wait(silence)
	m.b.poll(true) // our own CM does this itself
	heard := map[signalling.ID]signalling.Event{}
	for range 2 {
		event := m.a.next()
		heard[event.ID] = event
	}
	if heard[again].Reason != signalling.RejectStale || heard[old.id].Type != signalling.Disconnected {
		m.Errorf("heard %+v", heard)
	}
	m.must(m.a.Disconnect(old.id))
	m.b.expect(signalling.Disconnected)
}

// losing cuts the wire for what do sends.
func (m *meeting) losing(do func()) {
	m.setWire(false)
	do()
	m.hearNothing(true)
	m.setWire(true)
}

func lossesAreResent(m *meeting) {
	id := m.a.resolve(m.b.here)
	m.losing(func() { m.must(m.a.Connect(id, signalling.Params{QPN: m.a.newQP().QPN()})) })
	request := m.b.expect(signalling.Requested)
	m.losing(func() { m.b.accept(request) })
	m.a.expect(signalling.Replied)
	m.losing(func() { m.must(m.a.Establish(id)) })
	m.wait(5 * time.Second)
	m.a.poll(true) // our own CM answers the repeated REP itself
	m.b.expect(signalling.Established)
}

// goesUnanswered checks that what send sends is tried 16 times over more than a minute, and then ends in p's event.
func (m *meeting) goesUnanswered(kind stats.Message, send func(), p *party, outcome signalling.EventType) {
	defer m.willSend(16, kind)()
	m.setWire(false)
	send()
	m.wait(time.Minute)
	m.hearNothing(true)
	m.wait(allResends - time.Minute)
	if event := p.expect(outcome); (event.Err != nil) != (outcome == signalling.Failed) {
		m.Errorf("got %+v", event)
	}
}

func unansweredRequest(m *meeting) {
	id := m.a.resolve(m.b.here)
	m.goesUnanswered(stats.REQ, func() { m.must(m.a.Connect(id, signalling.Params{QPN: m.a.newQP().QPN()})) }, m.a, signalling.Failed)
}

func unansweredReply(m *meeting) {
	m.a.dial(m.b.here)
	request := m.b.expect(signalling.Requested)
	m.goesUnanswered(stats.REP, func() { m.b.accept(request) }, m.b, signalling.Failed)
}

func unansweredDisconnect(m *meeting) {
	active, _ := m.establish()
	m.goesUnanswered(stats.DREQ, func() { m.must(m.a.Disconnect(active.id)) }, m.a, signalling.Disconnected)
}
