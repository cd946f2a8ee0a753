package sa

import (
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

func gid(s string) verbs.GID { return verbs.GIDFromAddr(netip.MustParseAddr(s)) }

var (
	broadcast = wire.Groups{PKey: 0xffff}.Broadcast()
	allHosts  = gid("ff12:401b:ffff::1")
	allNodes  = gid("ff12:601b:ffff::1")
	peer      = gid("fe80::2")
)

// rig is a Client on a port behind which a small SA answers.
type rig struct {
	*Client
	t     *testing.T
	clock time.Time
	stats stats.Set

	smLID      verbs.LID
	noSendOnly bool
	status     mad.Status  // if set, the answer to everything
	lose       func() bool // asked for each request and each answer
	requests   []message
	addresses  []mad.Address // of the requests
	members    map[verbs.GID]joinState
	replies    []mad.Datagram
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, clock: time.Unix(1000, 0), smLID: 1, members: map[verbs.GID]joinState{}, lose: func() bool { return false }}
	r.Client = New(Config{Port: r, Stats: &r.stats, Rand: rand.New(rand.NewPCG(1, 2)), Binding: hca.Binding{
		Port: 1, PKey: 0xffff, GID: verbs.GIDEntry{GID: gid("fe80::1"), Index: 2},
		Attr: verbs.PortAttr{InfiniBand: true, LID: 8, SMLID: 1},
	}})
	return r
}

func (r *rig) Send(to mad.Address, d *mad.Datagram) error {
	request, _ := decode(d)
	r.requests, r.addresses = append(r.requests, request), append(r.addresses, to)
	if to.LID != r.smLID || r.lose() {
		return nil
	}
	reply, _ := decode(d)
	if reply.status = r.status; reply.status == 0 {
		reply.status = r.serve(reply)
	}
	if reply.method = mad.MethodGetResponse; request.method == mad.MethodDelete {
		reply.method = mad.MethodDeleteResponse
	}
	if !r.lose() {
		r.replies = append(r.replies, *reply.encode())
	}
	return nil
}

func (r *rig) serve(m message) mad.Status {
	switch rec := m.record.(type) {
	case *pathRecord:
		rec.lid, rec.slid, rec.mtu, rec.rate, rec.lifetime = 0x22, 9, verbs.MTU4096, 7, 18
	case *memberRecord:
		switch {
		case m.method == mad.MethodDelete && rec.state&^r.members[rec.mgid] != 0, r.noSendOnly && rec.state != fullMember:
			return statusInvalid
		case m.method == mad.MethodDelete:
			if r.members[rec.mgid] &^= rec.state; r.members[rec.mgid] == 0 {
				delete(r.members, rec.mgid)
			}
			return 0
		case rec.mgid == broadcast:
			rec.route, rec.qkey = everyField, 0xb1b
		case m.mask&memberParameters != memberParameters:
			return statusTooFewComponents
		}
		r.members[rec.mgid] |= rec.state
		rec.lid = 0xc001
	}
	return 0
}

func (r *rig) Receive(d *mad.Datagram) (mad.Address, bool, error) {
	if len(r.replies) == 0 {
		return mad.Address{}, false, nil
	}
	*d, r.replies = r.replies[0], r.replies[1:]
	return mad.Address{LID: r.smLID}, true, nil
}

// run polls, at the times that the client asks for, until it has nothing left to do.
func (r *rig) run() (events []subnet.Event) {
	for {
		if e, ok := r.Poll(r.clock); ok {
			events = append(events, e)
		} else if len(r.replies) == 0 {
			if r.Deadline().IsZero() {
				return events
			}
			r.clock = r.Deadline()
		}
	}
}

// succeed runs the client and expects so many answers, none of them a failure.
func (r *rig) succeed(count int) []subnet.Event {
	r.t.Helper()
	events := r.run()
	for _, e := range events {
		if e.Err != nil {
			r.t.Fatal(e.Err)
		}
	}
	if len(events) != count {
		r.t.Fatalf("%d answers, want %d", len(events), count)
	}
	return events
}
