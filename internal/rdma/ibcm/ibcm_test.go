package ibcm

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

func (n *node) drain(t *testing.T, now time.Time) (events []signalling.Event) {
	t.Helper()
	for {
		e, ok, err := n.Poll(now, true)
		if err != nil {
			t.Fatal(err)
		}
		if ok {
			events = append(events, e)
		} else if len(n.in) == 0 {
			return events
		}
	}
}

func (n *node) dial(t *testing.T, target signalling.Target, qp verbs.QPN) signalling.ID {
	t.Helper()
	id, err := n.Resolve(target)
	if err == nil {
		err = n.Connect(id, signalling.Params{QPN: qp})
	}
	if err != nil {
		t.Fatal(err)
	}
	return id
}

func (n *node) passTo(other *node) {
	for _, p := range n.out {
		other.in = append(other.in, packet{n.source(), p.datagram})
	}
	n.out = nil
}

// checkEmpty releases everything and checks that, after timewait, nothing is left.
func (n *node) checkEmpty(t *testing.T, now time.Time) {
	t.Helper()
	n.in = nil
	for id := range n.lastID {
		n.Release(id + 1)
	}
	if events := n.drain(t, now.Add(time.Minute)); len(events) > 0 {
		t.Errorf("events after Release: %+v", events)
	}
	left := []int{len(n.byID), len(n.byCommID), len(n.byRequest), len(n.byQP), n.resends.Len(), len(n.timewait)}
	if slices.Max(left) > 0 || !n.Deadline().IsZero() {
		t.Errorf("left over: %v, deadline %v", left, n.Deadline())
	}
}

func TestDefaultsInREQ(t *testing.T) {
	a, b := newNode(0xa, false, 0), newNode(0xb, false, 0)
	cfg := a.cfg
	cfg.Retries, cfg.ResponseTimeout, cfg.AckTimeout, cfg.TrafficClass, cfg.ServiceLevel = 0, 0, 14, 0x68, 3
	a.CM = New(cfg)
	a.dial(t, b.target(), 0x20)
	_, msg, _ := decode(&a.out[0].datagram)
	r, _ := msg.(*req)
	if r.maxResends != 15 || r.diallerTimeout != 20 || r.acceptorTimeout != 20 ||
		r.ackTimeout != 14 || r.trafficClass != 0x68 || r.sl != 3 || r.hopLimit != 64 || r.subnetLocal {
		t.Errorf("REQ is %+v", r)
	}
}

func TestREPNeverGivesZeroRNRRetries(t *testing.T) {
	a, b := newNode(0xa, false, 0), newNode(0xb, false, 0)
	a.dial(t, b.target(), 0x20)
	a.passTo(b)
	if err := b.Accept(b.drain(t, start)[0].ID, signalling.Params{QPN: 0x21}); err != nil {
		t.Fatal(err)
	}
	_, msg, _ := decode(&b.out[0].datagram)
	if r, _ := msg.(*rep); r.rnrRetry != 1 {
		t.Errorf("RNR retries %d", r.rnrRetry)
	}
}

func TestRoutedREQIsAnsweredThroughTheRouter(t *testing.T) {
	a, b := newNode(0xa, true, 0), newNode(0xb, true, 0)
	target := b.target()
	target.Path.Vector.Global, target.Path.Vector.HopLimit = true, 9
	a.dial(t, target, 0x20)
	router := mad.Address{LID: 0x77, SL: 2, PathBits: 1, Global: true, GID: a.cfg.Binding.GID.GID}
	b.in = []packet{{router, a.out[0].datagram}}
	attr, err := b.QPAttr(b.drain(t, start)[0].ID, verbs.StateRTR)
	want := verbs.AddressVector{
		Port: 1, DLID: 0x77, SL: 2, SourcePathBits: 1, StaticRate: 7, Global: true, DGID: router.GID, GIDIndex: 3, HopLimit: 9,
	}
	if err != nil || attr.Path != want {
		t.Errorf("path %+v, %v; want %+v", attr.Path, err, want)
	}
}

func TestTimewaitIsBounded(t *testing.T) {
	a, b := newNode(0xa, false, 0), newNode(0xb, false, 0)
	a.drain(t, start)
	for range maxTimewait + 10 {
		a.Release(a.dial(t, b.target(), 0x20))
		a.out = nil
	}
	if len(a.byCommID) != maxTimewait {
		t.Errorf("%d connections are remembered", len(a.byCommID))
	}
	a.checkEmpty(t, start)
}

func TestFloodDoesNotHoldUpPoll(t *testing.T) {
	n := newNode(0xa, false, 0)
	n.in = make([]packet, receiveBudget+1)
	if _, ok, err := n.Poll(start, true); ok || err != nil || len(n.in) != 1 || !n.Deadline().Equal(start) {
		t.Errorf("Poll: %v, %v, %d unread, deadline %v", ok, err, len(n.in), n.Deadline())
	}
	if got := n.stats.Events[stats.EventMalformedMAD].Load(); got != receiveBudget {
		t.Errorf("%d counted as malformed", got)
	}
}

func TestPortErrorIsFinal(t *testing.T) {
	n, gone := newNode(0xa, false, 0), errors.New("gone")
	for _, n.receiveErr = range []error{gone, nil} {
		if _, _, err := n.Poll(start, true); !errors.Is(err, gone) {
			t.Errorf("Poll: %v", err)
		}
	}
}

// TestRandomCalls makes any call in any state, over a wire that loses, repeats and reorders.
func TestRandomCalls(t *testing.T) {
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		nodes := []*node{newNode(0xa, seed%2 == 0, 0), newNode(0xb, seed%2 == 0, 0)}
		now := start
		for range 400 {
			side := random.IntN(2)
			n, other := nodes[side], nodes[1-side]
			id, params := n.lastID-signalling.ID(random.IntN(2)), n.params(verbs.QPN(random.IntN(4)))
			actions := []func(){
				func() { n.dial(t, other.target(), params.QPN) },
				func() { _ = n.Accept(id, params) },
				func() { _ = n.Establish(id) },
				func() { _ = errors.Join(n.Establish(id), n.Accept(id, params)) },
				func() { _ = n.Reject(id, nil) },
				func() { _ = n.NotifyData(id) },
				func() { _ = n.Disconnect(id) },
				func() { n.Abandon(id) },
				func() { now = now.Add(time.Duration(random.IntN(5)) * time.Second) },
			}
			actions[random.IntN(len(actions))]()
			for range min(len(n.out), 3) {
				recent := n.out[len(n.out)-1-random.IntN(min(len(n.out), 3))]
				other.in = append(other.in, packet{n.source(), recent.datagram})
			}
			other.drain(t, now)
		}
		for _, n := range nodes {
			n.checkEmpty(t, now)
		}
		if t.Failed() {
			t.Fatalf("seed %d", seed)
		}
	}
}

// FuzzReceive gives a node with connections in several states any two MADs from their peer.
func FuzzReceive(f *testing.F) {
	for _, m := range []message{
		vectors[0].message,
		&rep{ends: ends{7, 0xa01}, qpn: 9},
		&mra{ends: ends{7, 0xa01}, timeout: 31},
		&rej{ends: ends{0xb01, 0}, reason: signalling.RejectTimeout, info: [72]byte{7: 0xb}},
		&rtu{ends: ends{0xb02, 0xa03}},
		&dreq{ends: ends{0xb02, 0xa03}, recipientQPN: 0xa1},
	} {
		f.Add(encode(1, m)[:], encode(2, m)[:])
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		a, b := newNode(0xa, false, 0), newNode(0xb, false, 0)
		a.dial(t, b.target(), 0x20)
		b.dial(t, a.target(), 0x21)
		b.dial(t, a.target(), 0x22)
		b.passTo(a)
		a.drain(t, time.Unix(1, 0))
		if err := a.Accept(3, a.params(1)); err != nil {
			t.Fatal(err)
		}
		for _, data := range [][]byte{first, second} {
			p := packet{address: b.source()}
			copy(p.datagram[:], data)
			a.in = append(a.in, p)
		}
		a.drain(t, time.Unix(2, 0))
		a.drain(t, start)
		a.checkEmpty(t, start)
	})
}
