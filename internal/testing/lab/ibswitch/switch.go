// Package ibswitch is an InfiniBand switch for the lab. It knows nothing until a subnet manager has
// configured it, and then forwards by the tables that it was given.
//
// It has one virtual lane, loses nothing to congestion, and leaves partitions to the adapters to enforce.
package ibswitch

import "sync"

// Port is the number of one of the switch's ports. Port 0 is the switch itself.
type Port uint8

// Ports is how many adapters can be plugged in. With port 0, they fill one mask of the multicast table.
const Ports = 15

// NodeGUID is the switch's own GUID.
const NodeGUID GUID = 0x505400fffe000100

// Cables carries what the switch sends. The switch holds no lock while it calls, so a method may block.
type Cables interface {
	// Deliver hands a packet to an adapter. It must not change the packet.
	Deliver(Port, Packet)
	// Signal tells an adapter that its link has trained, or has been lost.
	Signal(p Port, up bool)
}

// Switch is one switch. Its methods are safe for any goroutine, and take ports from 1 to Ports.
type Switch struct {
	cables Cables

	mu      sync.Mutex
	ports   [Ports + 1]port
	tables  tables
	traps   uint64
	counts  Counts
	pending []func() // calls to cables, for when mu is released
}

// New returns a switch with nothing plugged in.
func New(cables Cables) *Switch {
	s := &Switch{
		cables: cables,
		counts: Counts{Requests: map[Request]int{}, Delivered: map[Delivery]int{}, Dropped: map[Drop]int{}},
	}
	s.tables.reset()
	for i := range s.ports {
		s.ports[i].info = newPortInfo()
		s.ports[i].setState(down)
	}
	s.ports[0].becomeManagementPort()
	return s
}

// do runs f under the lock, and then sends what it has queued.
func (s *Switch) do(f func()) {
	s.mu.Lock()
	f()
	pending := s.pending
	s.pending = nil
	s.mu.Unlock()
	for _, send := range pending {
		send()
	}
}

// Receive takes a packet from an adapter. The switch may change data, and passes it on.
func (s *Switch) Receive(from Port, data []byte) {
	s.do(func() {
		p, ok := Parse(data)
		switch {
		case !ok:
			s.counts.Dropped[Malformed]++
		case !s.ports[from].carries(p):
			s.counts.Dropped[PortNotReady]++
		case p.isManagement():
			s.manage(from, p)
		case p.DLID().IsMulticast():
			s.replicate(from, p)
		default:
			s.inspect(from, p)
			s.forward(p)
		}
	})
}

func (s *Switch) manage(from Port, p Packet) {
	m, ok := p.MAD()
	switch {
	case !ok:
		s.counts.Dropped[Malformed]++
	case m.Class() == ClassDirected:
		s.direct(from, p, m)
	case p.DLID() != s.ports[0].lid():
		s.forward(p)
	case s.answer(from, m):
		s.forward(smpPacket(p.DLID(), p.SLID(), m))
	}
}

// direct takes an SMP one hop along its list of ports, or back. The hop pointer is the index of the link just crossed.
func (s *Switch) direct(from Port, p Packet, m MAD) {
	hop, hops := int(m[smpHopPointer]), int(m[smpHopCount])
	switch {
	case hop == 0 || hop > hops || hops >= blockSize:
		s.counts.Dropped[Malformed]++
	case m.status()&returning != 0:
		m[smpHopPointer]--
		s.send(Port(m[smpReturnPath+hop-1]), p)
	case hop < hops:
		m[smpReturnPath+hop] = byte(from)
		m[smpHopPointer]++
		s.send(Port(m[smpInitialPath+hop+1]), p)
	default:
		m[smpReturnPath+hop] = byte(from)
		if s.answer(from, m) {
			s.send(from, p)
		}
	}
}

func (s *Switch) forward(p Packet) { s.send(s.tables.route(p.DLID()), p) }

func (s *Switch) replicate(from Port, p Packet) {
	members := s.tables.members(p.DLID())
	if members == 0 {
		s.counts.Dropped[NoRoute]++
	}
	for to := Port(1); to <= Ports; to++ {
		if to != from && members&(1<<to) != 0 {
			s.send(to, p)
		}
	}
}

func (s *Switch) send(to Port, p Packet) {
	switch {
	case to == 0 || to > Ports:
		s.counts.Dropped[NoRoute]++
	case !s.ports[to].carries(p):
		s.counts.Dropped[PortNotReady]++
	default:
		if !p.isManagement() {
			s.counts.Delivered[Delivery{to, p.DLID()}]++
		}
		s.pending = append(s.pending, func() { s.cables.Deliver(to, p) })
	}
}

// inspect looks at what passes between subnet administration and its clients.
func (s *Switch) inspect(from Port, p Packet) {
	m, ok := p.MAD()
	switch {
	case !ok || m.Class() != ClassSA || m.controlsTransfer():
	case !m.Method().isResponse():
		s.counts.Requests[Request{from, m.Method(), m.Attribute()}]++
	case m.Method() == GetResponse && m.Attribute() == PathRecord:
		s.makeGlobal(m[saData:])
	}
}

// makeGlobal gives a path to or from a port that requires a GRH a hop limit, which tells both ends to use one.
// A manager that knows of virtual ports does this itself. OpenSM does not.
func (s *Switch) makeGlobal(path []byte) {
	const destinationGUID, sourceGUID, hopLimit = 16, 32, 47
	destination, source := GUID(be.Uint64(path[destinationGUID:])), GUID(be.Uint64(path[sourceGUID:]))
	for i := range s.ports {
		if a := s.ports[i].adapter; a != nil && a.RequiresGRH && (a.GUID == destination || a.GUID == source) {
			path[hopLimit] = max(path[hopLimit], 2)
		}
	}
}
