package ibcm

import (
	"math/rand/v2"
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

var start = time.Unix(1_000_000, 0)

type packet struct {
	address  mad.Address
	datagram mad.Datagram
}

// testPort is a mad.Port whose queues a test fills and empties.
type testPort struct {
	in, out             []packet
	sendErr, receiveErr error
}

func (p *testPort) Send(to mad.Address, d *mad.Datagram) error {
	if p.sendErr == nil {
		p.out = append(p.out, packet{to, *d})
	}
	return p.sendErr
}

func (p *testPort) Receive(d *mad.Datagram) (mad.Address, bool, error) {
	if p.receiveErr != nil || len(p.in) == 0 {
		return mad.Address{}, false, p.receiveErr
	}
	next := p.in[0]
	p.in, *d = p.in[1:], next.datagram
	return next.address, true, nil
}

// fixedSource makes IDs and PSNs that a reader can recognise.
type fixedSource uint64

func (s fixedSource) Uint64() uint64 { return uint64(s) }

// node is a CM all of whose numbers start with one hex digit, which is also its name.
type node struct {
	*CM
	testPort
	digit  uint8
	stats  stats.Set
	refuse bool // Poll with admit false
}

func newNode(digit uint8, infiniBand bool, restarts int) *node {
	n, d := &node{digit: digit}, uint64(digit)
	binding := hca.Binding{
		Port: 1, PKey: 0xffff, PKeyIndex: 2,
		GID:  verbs.GIDEntry{GID: verbs.GID{0xfe, 0x80, 15: digit}, Index: 3},
		Attr: verbs.PortAttr{InfiniBand: infiniBand, MTU: verbs.MTU2048},
	}
	if infiniBand {
		binding.Attr.LID = verbs.LID(digit)
	}
	n.CM = New(Config{
		Port: &n.testPort, Binding: binding, NodeGUID: verbs.GUID(d), QPN: verbs.QPN(d), Stats: &n.stats,
		Retries: 2, Rand: rand.New(fixedSource((d<<8|uint64(restarts)<<4)<<32 | d*0x111111)),
	})
	return n
}

// target is how other nodes dial n.
func (n *node) target() signalling.Target {
	b := n.cfg.Binding
	v := verbs.AddressVector{Port: 1, DGID: b.GID.GID, GIDIndex: 3, Global: true, HopLimit: 64}
	if b.Attr.InfiniBand {
		v.DLID, v.SL, v.StaticRate, v.Global, v.HopLimit = b.Attr.LID, 5, 7, false, 0
	}
	return signalling.Target{QPN: n.cfg.QPN, Path: subnet.Path{Vector: v, MTU: verbs.MTU2048, PacketLifetime: 16}}
}

// source is what the receiver of a MAD from n sees.
func (n *node) source() mad.Address { return mad.AddressOf(n.target().Path.Vector) }

func (n *node) params(qp verbs.QPN) signalling.Params {
	return signalling.Params{
		QPN: n.cfg.QPN<<4 | qp, SRQ: n.digit == 0xb, RetryCount: 6, RNRRetry: n.digit - 6,
		PrivateData: []byte{n.digit, n.digit},
	}
}
