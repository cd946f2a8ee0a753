package sim

import (
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/config"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/ibcm"
	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/testing/fake"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

const (
	visitLength, visitTick = 60 * time.Millisecond, 2 * time.Millisecond
	garbageFrames          = 8
	oversized              = 70_000
)

// stranger is a faulty client of a node: it sends garbage in MADs, in datagrams, in its
// private data and over its connection, and then leaves, often without a word.
type stranger struct {
	*world
	adapter   *fake.Adapter
	device    *fake.Device
	memory    hca.Memory
	signaller signalling.Signaller
	qp        hca.QP
	doomed    bool
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// visit has a new stranger call on m. A doomed one dies in the middle of a message.
func (m *machine) visit(doomed bool) {
	if m.opening == nil {
		return
	}
	m.strangers++
	s := &stranger{world: m.world, doomed: doomed, adapter: m.fabric.AddAdapter(fake.AdapterConfig{
		Addr: address(strangerPrefix, m.strangers), InfiniBand: m.link.infiniBand, MTU: m.link.mtu,
	})}
	s.device = s.adapter.Open()
	s.memory = must(s.device.Allocate(2 * garbageFrames * oversized))
	s.qp = s.newQP(verbs.RC)

	link, _ := m.opening.node.Status(m.now(), false)
	target := signalling.Target{Path: subnet.Path{Vector: m.adapter.Vector(), MTU: m.link.mtu}, QPN: verbs.QPN(link.QPN)}
	s.sendDatagrams(target)
	if m.cfg.CM == config.RDMACM {
		target.Underlay = netip.AddrPortFrom(target.Path.Vector.DGID.Addr(), config.DefaultPort)
		s.signaller = must(s.adapter.OpenRDMACM(config.Default(), &stats.Set{}))
	} else {
		port := s.adapter.OpenMAD()
		s.sendMADs(port, target)
		s.signaller = ibcm.New(ibcm.Config{
			Port: port, Binding: s.adapter.Binding(), NodeGUID: s.adapter.GUID(), Stats: &stats.Set{}, Rand: m.fabric.Rand(),
		})
	}
	_, _ = s.signaller.Resolve(target) // With no path, it just leaves.
	stop := m.every(visitTick, s.poll)
	m.fabric.After(visitLength, func() {
		stop()
		if s.chance(0.5) {
			_ = s.signaller.Close()
		}
		s.adapter.Crash()
	})
}

func (s *stranger) newQP(kind verbs.QPType) hca.QP {
	cq := must(s.device.CreateCQ(garbageFrames, nil))
	return must(s.device.CreateQP(hca.QPConfig{Type: kind, SendCQ: cq, RecvCQ: cq, Capacity: verbs.QPCapacity{SendDepth: garbageFrames}}))
}

func (s *stranger) noise(most int) []byte {
	return slices.Clone(noise[s.rng.IntN(1000):][:s.rng.IntN(most+1)])
}

// frames returns sends of garbage that is mostly behind a header of a known type.
func (s *stranger) frames(half, longest int) (sends []verbs.Send) {
	for i := range garbageFrames {
		buf := s.memory.Bytes()[(half*garbageFrames+i)*oversized:][:oversized]
		n := copy(buf, s.noise(pick(s.world, 3, 30, 300, longest)))
		wire.PutHeader(buf, pick(s.world, wire.TypeIPv4, wire.TypeIPv6, wire.TypeARP, 0x1234))
		if s.chance(0.5) {
			wire.PutExtensionHeader(buf, wire.Kind(s.rng.IntN(6)))
			wire.PutRecordHeader(buf[wire.HeaderLen:], s.rng.IntN(n+1))
		}
		if i == garbageFrames-1 && (s.doomed || s.chance(0.5)) {
			n = longest
		}
		sends = append(sends, verbs.Send{Buf: buf[:n], LKey: s.memory.LKey()})
	}
	return sends
}

func (s *stranger) sendDatagrams(to signalling.Target) {
	qp := s.newQP(verbs.UD)
	for state := verbs.StateInit; state <= verbs.StateRTS; state++ {
		must(0, qp.Modify(verbs.QPAttr{State: state, Port: 1}))
	}
	must(qp.PostSendTo(must(s.device.CreateAH(to.Path.Vector)), to.QPN, fake.QKey, s.frames(0, s.link.mtu.Bytes())))
}

func (s *stranger) sendMADs(port mad.Port, to signalling.Target) {
	const firstAttribute, attributes = 0x10, 8
	for i := range mad.Attribute(attributes) {
		d := mad.New(mad.Header{Class: mad.ClassCM, ClassVersion: mad.ClassVersion, Method: mad.MethodSend, Attribute: firstAttribute + i})
		copy(d.Body(), s.noise(mad.Len))
		must(0, port.Send(mad.AddressOf(to.Path.Vector), d))
	}
}

// poll ignores errors, which only mean that the node has hung up.
func (s *stranger) poll() {
	event, _, _ := s.signaller.Poll(s.now(), false)
	switch event.Type {
	case signalling.Resolved:
		hello := wire.Hello{
			QPN: 0x99, ReceiveMTU: 65524, Extended: s.chance(0.7), Features: wire.Features(s.rng.Uint32()),
			Worker: uint8(s.rng.Uint32()), PKey: 0xffff, QKey: fake.QKey,
		}
		data := pick(s.world, hello.Bytes(), hello.Bytes(), hello.Bytes(), s.noise(56), nil)
		_ = s.signaller.Connect(event.ID, signalling.Params{QPN: s.qp.QPN(), PrivateData: data})
	case signalling.Replied:
		for state := verbs.StateInit; state <= verbs.StateRTS; state++ {
			attr, err := s.signaller.QPAttr(event.ID, state)
			if err != nil {
				return
			}
			must(0, s.qp.Modify(attr))
		}
		if s.chance(0.7) {
			_ = s.signaller.Establish(event.ID)
		}
		if s.doomed || s.chance(0.3) {
			s.adapter.CutMidMessage()
		}
		must(s.qp.PostSend(s.frames(1, oversized)))
	default:
	}
}
