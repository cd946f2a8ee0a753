package ibswitch

// Adapter is what is at the other end of a cable.
type Adapter struct {
	GUID        GUID
	RequiresGRH bool
}

// Plug connects an adapter to a port, in place of any other. The link trains unless the cable is cut.
func (s *Switch) Plug(p Port, a Adapter) {
	s.do(func() {
		s.ports[p].adapter = &a
		s.train(p)
	})
}

// Unplug takes the adapter away, as when its host loses power.
func (s *Switch) Unplug(p Port) {
	s.do(func() {
		s.ports[p].adapter = nil
		s.train(p)
	})
}

// SetCut cuts a port's cable, or mends it. A mended link carries only subnet management until it is activated.
func (s *Switch) SetCut(p Port, cut bool) {
	s.do(func() {
		if s.ports[p].cut != cut {
			s.ports[p].cut = cut
			s.train(p)
		}
	})
}

// Active reports whether the manager has activated the switch's end of a link.
func (s *Switch) Active(p Port) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ports[p].state() == active
}

// train starts a link afresh, and tells its other end and the manager how that went.
func (s *Switch) train(n Port) {
	p := &s.ports[n]
	up := p.adapter != nil && !p.cut
	switch {
	case up:
		p.setState(initialise)
	case p.state() == down:
		return
	default:
		p.setState(down)
	}
	s.pending = append(s.pending, func() { s.cables.Signal(n, up) })
	s.reportLinkChange()
}

type portState uint8

const (
	unchanged portState = iota
	down
	initialise
	armed
	active
)

// Offsets in PortInfo.
const (
	portLID          = 16
	portManagerLID   = 18
	portCapabilities = 20
	portLocalNumber  = 28
	portStateField   = 32 // the low half; the speeds supported are in the high one
	portPhysical     = 33 // the high half; the state to fall back on is in the low one
)

// portInfoSettable has the bits of PortInfo that a manager may set, but for the states.
var portInfoSettable = block{
	0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, // M_Key
	0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, // the subnet's prefix
	0xff, 0xff, 0xff, 0xff, // our LID and the manager's
	26: 0xff, 0xff, // the M_Key's lease
	34: 0xc7, // the M_Key's protection, LMC
	36: 0xff, // the neighbour's MTU, the manager's SL
	38: 0xff, // the limit of high priority
	42: 0xff, // stalls and lifetime
	51: 0x1f, // the subnet's timeout
	53: 0xff, // thresholds of errors
}

func newPortInfo() block {
	const widths1xAnd4x, width4x, sdr, mtu4096, oneVL = 3, 2, 1, 5, 1
	return block{
		29: widths1xAnd4x, widths1xAnd4x, width4x, // enabled, supported, active
		32: sdr << 4,
		35: sdr<<4 | sdr, // active, enabled
		36: mtu4096 << 4, // of the neighbour
		37: oneVL << 4,   // supported
		41: mtu4096,      // supported
		43: oneVL << 4,   // in use
	}
}

type port struct {
	info    block
	adapter *Adapter
	cut     bool
}

func (p *port) becomeManagementPort() {
	const sendsTraps, hasMulticastTop = 1 << 3, 1 << 30
	be.PutUint32(p.info[portCapabilities:], sendsTraps|hasMulticastTop)
	p.setState(active)
}

func (p *port) lid() LID         { return LID(be.Uint16(p.info[portLID:])) }
func (p *port) managerLID() LID  { return LID(be.Uint16(p.info[portManagerLID:])) }
func (p *port) state() portState { return portState(p.info[portStateField] & 0xf) }

func (p *port) setState(to portState) {
	const polling, linkUp = 2, 5
	p.info[portStateField] = p.info[portStateField]&0xf0 | byte(to)
	p.info[portPhysical] = linkUp<<4 | polling
	if to == down {
		p.info[portPhysical] = polling<<4 | polling
	}
}

func (p *port) carries(packet Packet) bool {
	return p.state() == active || p.state() != down && packet.isManagement()
}
