package ibswitch

import (
	"maps"
	"slices"
	"testing"
)

const (
	managerPort Port = 1
	switchLID   LID  = 100
	group            = firstMulticast + 33
)

// bench stands for three adapters, whose LIDs are their ports' numbers. The first has the manager.
type bench struct {
	*Switch
	t        *testing.T
	received map[Port][]Packet
	link     map[Port]bool
}

func (b *bench) Deliver(p Port, packet Packet) { b.received[p] = append(b.received[p], packet) }
func (b *bench) Signal(p Port, up bool)        { b.link[p] = up }

func plugged(t *testing.T) *bench {
	b := &bench{t: t, received: map[Port][]Packet{}, link: map[Port]bool{}}
	b.Switch = New(b)
	for p := Port(1); p <= 3; p++ {
		b.Plug(p, Adapter{GUID: GUID(p), RequiresGRH: p == 3})
	}
	return b
}

func configured(t *testing.T) *bench {
	b := plugged(t)
	b.set(portInfo, 0, block{portLID + 1: byte(switchLID), portManagerLID + 1: byte(managerPort)})
	b.set(switchInfo, 0, block{unicastTop + 1: byte(switchLID), switchFlags: linkChanged})
	b.set(unicastTable, 0, block{noPort, 1, 2, 3})
	for p := Port(1); p <= 3; p++ {
		b.activate(p)
	}
	return b
}

func (b *bench) activate(p Port) {
	b.t.Helper()
	b.set(portInfo, uint32(p), block{portStateField: byte(armed)})
	b.set(portInfo, uint32(p), block{portStateField: byte(active)})
}

func newMAD(c Class, method Method, a Attribute, modifier uint32) MAD {
	m := make(MAD, madSize)
	m[madClass], m[madMethod] = byte(c), byte(method)
	be.PutUint16(m[madAttribute:], uint16(a))
	be.PutUint32(m[madModifier:], modifier)
	return m
}

// directed is an SMP as it leaves the manager's adapter for the switch, and then for any further ports.
func directed(m MAD, further ...byte) Packet {
	m[smpHopPointer], m[smpHopCount] = 1, byte(1+len(further))
	copy(m[smpInitialPath+1:], append([]byte{1}, further...))
	return smpPacket(permissive, permissive, m)
}

func datagram(to LID, m MAD) Packet {
	p := smpPacket(0, to, m)
	p[0], p.Transport()[7] = 0, 1 // VL 0, queue pair 1
	return p
}

// only takes the one packet that has been delivered, which must have left by this port.
func (b *bench) only(p Port) MAD {
	b.t.Helper()
	if len(b.received) != 1 || len(b.received[p]) != 1 {
		b.t.Fatalf("want one packet on port %d, got %v", p, b.received)
	}
	m, _ := b.received[p][0].MAD()
	clear(b.received)
	return m
}

func (b *bench) ask(method Method, a Attribute, modifier uint32, value block) (block, status) {
	b.t.Helper()
	m := newMAD(ClassDirected, method, a, modifier)
	*m.data() = value
	b.Receive(managerPort, directed(m))
	answer := b.only(managerPort)
	if answer.Method() != GetResponse || answer.status()&returning == 0 {
		b.t.Fatalf("not an answer: %x", answer)
	}
	return *answer.data(), answer.status() &^ returning
}

func (b *bench) set(a Attribute, modifier uint32, value block) {
	b.t.Helper()
	if _, outcome := b.ask(Set, a, modifier, value); outcome != success {
		b.t.Fatalf("setting attribute %#x: status %#x", a, outcome)
	}
}

func (b *bench) expectRoute(from Port, to LID, want ...Port) {
	b.t.Helper()
	b.Receive(from, datagram(to, nil))
	if got := slices.Sorted(maps.Keys(b.received)); !slices.Equal(got, want) {
		b.t.Errorf("from port %d, LID %#x reaches %v, want %v", from, to, got, want)
	}
	clear(b.received)
}

func TestDirectedRouteThereAndBack(t *testing.T) {
	b := plugged(t)
	b.Receive(managerPort, directed(newMAD(ClassDirected, Get, nodeInfo, 0), 3))
	m := b.only(3)
	if m[smpHopPointer] != 2 || m[smpReturnPath+1] != byte(managerPort) {
		t.Fatalf("on the way there: %x", m)
	}
	m[madMethod] = byte(GetResponse)
	be.PutUint16(m[madStatus:], uint16(returning))
	b.Receive(3, smpPacket(permissive, permissive, m))
	if m = b.only(managerPort); m[smpHopPointer] != 1 {
		t.Errorf("on the way back: %x", m)
	}
}

func TestAnswersByLID(t *testing.T) {
	b := configured(t)
	b.Receive(2, smpPacket(2, switchLID, newMAD(ClassLIDRouted, Get, nodeInfo, 0)))
	m := b.only(2)
	if info := m.data(); m.status() != success || info[3] != Ports || GUID(be.Uint64(info[12:])) != NodeGUID || info[36] != 2 {
		t.Errorf("status %#x, NodeInfo %x", m.status(), info)
	}
}

func TestRefusals(t *testing.T) {
	b := plugged(t)
	for name, c := range map[string]struct {
		attribute Attribute
		modifier  uint32
		value     block
		want      status
	}{
		"unknown attribute":        {0xff00, 0, block{}, unsupported},
		"no such port":             {portInfo, Ports + 1, block{}, invalidValue},
		"active before armed":      {portInfo, 2, block{portStateField: byte(active)}, invalidValue},
		"armed without a link":     {portInfo, 4, block{portStateField: byte(armed)}, invalidValue},
		"beyond the unicast table": {unicastTable, uint32(firstMulticast) / blockSize, block{}, invalidValue},
		"a second mask of ports":   {multicastTable, 1 << 28, block{}, invalidValue},
	} {
		if _, got := b.ask(Set, c.attribute, c.modifier, c.value); got != c.want {
			t.Errorf("%s: status %#x, want %#x", name, got, c.want)
		}
	}
}

func TestUnicastObeysTheTable(t *testing.T) {
	plugged(t).expectRoute(1, 2)
	b := configured(t)
	b.expectRoute(1, 2, 2)
	b.expectRoute(1, blockSize+1)
	b.set(unicastTable, 0, block{noPort, 1, 3, 2})
	b.expectRoute(1, 2, 3)
	b.set(switchInfo, 0, block{unicastTop + 1: 1})
	b.expectRoute(1, 2)
	if c := b.Counts(); c.Dropped[NoRoute] != 2 || !maps.Equal(c.Delivered, map[Delivery]int{{2, 2}: 1, {3, 2}: 1}) {
		t.Errorf("counts: %+v", c)
	}
}

func TestMulticastObeysTheTable(t *testing.T) {
	b := configured(t)
	b.expectRoute(1, group)
	b.set(multicastTable, 1, block{3: 1<<1 | 1<<3})
	b.expectRoute(2, group, 1, 3)
	b.expectRoute(1, group, 3)
	b.expectRoute(1, group+1)
	b.set(switchInfo, 0, block{multicastTop: 0xc0, 32})
	b.expectRoute(2, group)
}

func TestCutCable(t *testing.T) {
	b := configured(t)
	for _, cut := range []bool{true, false} {
		b.SetCut(2, cut)
		if trap := b.only(managerPort); trap.Method() != Trap || be.Uint16(trap.data()[4:]) != 128 || b.link[2] == cut {
			t.Errorf("cut %t: link up %t, trap %x", cut, b.link[2], trap)
		}
		info, _ := b.ask(Get, switchInfo, 0, block{})
		if cleared, _ := b.ask(Set, switchInfo, 0, info); info[switchFlags] != linkChanged || cleared[switchFlags] != 0 {
			t.Errorf("cut %t: flags %#x, and %#x once acknowledged", cut, info[switchFlags], cleared[switchFlags])
		}
		b.expectRoute(1, 2)
		b.expectRoute(2, 1)
	}
	b.activate(2)
	b.expectRoute(1, 2, 2)
}

func TestCountsRequests(t *testing.T) {
	b := configured(t)
	b.Receive(2, datagram(1, newMAD(ClassSA, Get, PathRecord, 0)))
	before := b.Counts()
	b.Receive(2, datagram(1, newMAD(ClassSA, GetTable, PathRecord, 0)))
	b.Receive(2, datagram(1, newMAD(ClassSA, Set, MCMemberRecord, 0)))
	b.Receive(3, datagram(1, newMAD(ClassSA, Delete, MCMemberRecord, 0)))
	b.Receive(1, datagram(2, newMAD(ClassSA, GetResponse, PathRecord, 0)))
	b.Receive(2, datagram(1, newMAD(ClassCM, Get, PathRecord, 0)))
	acknowledgement := newMAD(ClassSA, GetTable, PathRecord, 0)
	acknowledgement[saTransferType], acknowledgement[saTransferFlags] = 2, 1
	b.Receive(2, datagram(1, acknowledgement))
	if c := b.Counts().Since(before); len(c.Requests) != 3 || c.PathQueries(2) != 1 || c.Joins(2) != 1 || c.Leaves(3) != 1 {
		t.Errorf("requests: %+v", c.Requests)
	}
}

func TestPathsOfAPortThatRequiresAGRH(t *testing.T) {
	b := configured(t)
	for _, c := range []struct{ source, destination, hopLimit byte }{{1, 2, 0}, {2, 3, 2}, {3, 2, 2}} {
		m := newMAD(ClassSA, GetResponse, PathRecord, 0)
		m[saData+23], m[saData+39] = c.destination, c.source
		b.Receive(1, datagram(2, m))
		if got := b.only(2)[saData+47]; got != c.hopLimit {
			t.Errorf("%+v: hop limit %d", c, got)
		}
	}
}

func TestDropsWhatItCannotRead(t *testing.T) {
	b := configured(t)
	whole := directed(newMAD(ClassDirected, Get, nodeInfo, 0))
	tooFar := directed(newMAD(ClassDirected, Get, nodeInfo, 0), make([]byte, blockSize)...)
	for size := range whole {
		b.Receive(1, whole[:size])
	}
	b.Receive(1, tooFar)
	if c := b.Counts(); len(b.received) > 0 || c.Dropped[Malformed] != len(whole)+1 {
		t.Errorf("delivered %v, dropped %v", b.received, c.Dropped)
	}
}
