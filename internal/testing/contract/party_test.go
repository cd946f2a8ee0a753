package contract

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/rdma/kernelcm"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

// What every signaller of the suite is set up with.
const (
	dscp, ackTimeout = 26, 18
	backlog          = 2
)

const (
	// silence is longer than the pause before an abandoned request is offered again.
	silence = 300 * time.Millisecond
	// allResends is longer than a message's 16 tries.
	allResends = 80 * time.Second
)

// manner is what the contract leaves to a signaller.
type manner struct {
	requestRoom   int  // for private data in a REQ
	holdsRequests bool // it offers an abandoned request again itself, without waiting for a resend
	confirmsData  bool // an Established event follows NotifyData
}

var (
	likeLibrdmacm = manner{requestRoom: 56, holdsRequests: true}
	likeOurOwn    = manner{requestRoom: 92, confirmsData: true}
)

// meeting is two signallers that reach each other. In most clauses a dials b.
type meeting struct {
	*testing.T
	manner
	a, b    *party
	now     func() time.Time
	onWire  func(stats.Message) int // how many have been sent, resends included
	setWire func(whole bool)        // nil if it cannot be cut
}

// party is a signaller and the port that it serves.
type party struct {
	signalling.Signaller
	meeting *meeting
	rig     *rig
	stats   stats.Set

	address      netip.Addr        // as the other side sees it
	here, nobody signalling.Target // the way to it, and to a service beside it that does not exist
	hasRequest   func() bool       // its descriptor for requests has fired

	unread []signalling.Event
}

func (m *meeting) newParty(r *rig) *party {
	r.allocate()
	return &party{meeting: m, rig: r}
}

// listen gives the party package kernelcm's signaller, which the other side reaches at address.
func (p *party) listen(start func(kernelcm.Options) (*kernelcm.Signaller, error), on netip.AddrPort, address netip.Addr) {
	s, err := start(kernelcm.Options{
		Device: p.rig.dev.Attr().Name, Binding: p.rig.binding, Listen: on, Discovers: true,
		Backlog: backlog, DialTimeout: patience, TrafficClass: dscp << 2, AckTimeout: ackTimeout, Stats: &p.stats,
	})
	p.Signaller, p.address = keep(p.rig, s, err), address
	p.here.Underlay, p.nobody.Underlay = netip.AddrPortFrom(address, on.Port()), netip.AddrPortFrom(address, on.Port()+1)
	p.hasRequest = func() bool { return p.rig.readable(s.FDs()[1]) }
}

func (m *meeting) must(errs ...error) {
	m.Helper()
	for _, err := range errs {
		m.a.rig.must(err)
	}
}

func (p *party) poll(admit bool) {
	event, ok, err := p.Poll(p.meeting.now(), admit)
	if p.meeting.must(err); ok {
		p.unread = append(p.unread, event)
	}
}

// keepDeadlines polls each party that has asked for it.
func (m *meeting) keepDeadlines() {
	for _, p := range []*party{m.a, m.b} {
		if at := p.Deadline(); !at.IsZero() && !at.After(m.now()) {
			p.poll(false)
		}
	}
}

func (m *meeting) wait(d time.Duration) {
	for end := m.now().Add(d); m.now().Before(end); m.keepDeadlines() {
		m.a.rig.pass(silence / 6)
	}
}

func (p *party) next() signalling.Event {
	p.rig.Helper()
	p.rig.await("event", func() bool {
		p.poll(true)
		p.meeting.keepDeadlines()
		return len(p.unread) > 0
	})
	event := p.unread[0]
	p.unread = p.unread[1:]
	return event
}

func (p *party) expect(want signalling.EventType) signalling.Event {
	p.rig.Helper()
	event := p.next()
	if event.Type != want {
		p.rig.Fatalf("got %+v, want type %d", event, want)
	}
	return event
}

func (p *party) expectRejection(want signalling.RejectReason) signalling.Event {
	p.rig.Helper()
	event := p.expect(signalling.Rejected)
	if event.Reason != want {
		p.rig.Fatalf("got %+v, want reason %d", event, want)
	}
	return event
}

// hearNothing checks that no party has an event, after time for one to come.
func (m *meeting) hearNothing(admit bool) {
	m.Helper()
	m.wait(silence)
	for _, p := range []*party{m.a, m.b} {
		if p.poll(admit); len(p.unread) > 0 {
			m.Fatalf("unexpected %+v", p.unread[0])
		}
	}
}

// side is one end of a connection.
type side struct {
	id signalling.ID
	qp end
}

func (p *party) newQP() end { return p.rig.end(verbs.RC, p.rig.cq(nil), nil) }

func (p *party) attr(id signalling.ID, state verbs.QPState) verbs.QPAttr {
	p.rig.Helper()
	attr, err := p.QPAttr(id, state)
	p.rig.must(err)
	return attr
}

func (p *party) start(s side) {
	p.rig.Helper()
	for state := verbs.StateInit; state <= verbs.StateRTS; state++ {
		p.rig.must(s.qp.Modify(p.attr(s.id, state)))
	}
}

func (p *party) resolve(target signalling.Target) signalling.ID {
	p.rig.Helper()
	id, err := p.Resolve(target)
	p.rig.must(err)
	if event := p.expect(signalling.Resolved); event.ID != id {
		p.rig.Fatalf("got %+v, want ID %d", event, id)
	}
	return id
}

// dial sends a REQ.
func (p *party) dial(target signalling.Target) side {
	p.rig.Helper()
	s := side{p.resolve(target), p.newQP()}
	p.rig.must(s.qp.Modify(p.attr(s.id, verbs.StateInit)))
	p.rig.must(p.Connect(s.id, signalling.Params{QPN: s.qp.QPN(), SRQ: true, RetryCount: 6, RNRRetry: 5, PrivateData: []byte("req")}))
	return s
}

// accept sends a REP.
func (p *party) accept(request signalling.Event) side {
	p.rig.Helper()
	s := side{request.ID, p.newQP()}
	p.start(s)
	p.rig.must(p.Accept(s.id, signalling.Params{QPN: s.qp.QPN(), RNRRetry: 4, PrivateData: []byte("rep")}))
	return s
}

// reply takes a connection from a to b as far as the REP's arrival.
func (m *meeting) reply() (active, passive side) {
	m.Helper()
	active = m.a.dial(m.b.here)
	passive = m.b.accept(m.b.expect(signalling.Requested))
	m.a.expect(signalling.Replied)
	return active, passive
}

func (m *meeting) establish() (active, passive side) {
	m.Helper()
	active, passive = m.reply()
	m.must(m.a.Establish(active.id))
	m.b.expect(signalling.Established)
	return active, passive
}

// willSend checks, when the function that it returns is called, how many of a message went out meanwhile.
func (m *meeting) willSend(want int, kind stats.Message) (check func()) {
	before := m.onWire(kind)
	return func() {
		m.Helper()
		if got := m.onWire(kind) - before; got != want {
			m.Errorf("%d of %v were sent, want %d", got, kind, want)
		}
	}
}

// counted lists the messages that the party has counted, sent ones with >.
func (p *party) counted() string {
	var list strings.Builder
	for i := range p.stats.MessagesSent {
		name := stats.Message(i).String() + " "
		list.WriteString(strings.Repeat(">"+name, int(p.stats.MessagesSent[i].Load())))
		list.WriteString(strings.Repeat("<"+name, int(p.stats.MessagesReceived[i].Load())))
	}
	return strings.TrimSpace(list.String())
}

// isPadded reports whether data is text, filled with zeros to size.
func isPadded(data []byte, text string, size int) bool {
	return string(data) == text+strings.Repeat("\x00", size-len(text))
}
