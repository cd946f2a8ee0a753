package ibswitch

const (
	multicastGroups = 1024
	masksInBlock    = blockSize / 2
	noPort          = 0xff
)

// Offsets in SwitchInfo.
const (
	unicastCapacity   = 0
	multicastCapacity = 4
	unicastTop        = 6
	switchFlags       = 11
	multicastTop      = 18

	linkChanged = 1 << 2 // a flag, which the manager clears by setting it
)

// switchInfoSettable has the bits of SwitchInfo that a manager may set.
var switchInfoSettable = block{
	unicastTop: 0xff, 0xff,
	0xff, 0xff, 0xff, // default ports
	switchFlags:  0xf8, // the lifetime of packets
	multicastTop: 0xff, 0xff,
}

// tables is what the manager has told the switch as a whole, in the form in which it did.
type tables struct {
	info      block
	pkeys     block // of port 0
	unicast   [firstMulticast / blockSize]block
	multicast [multicastGroups / masksInBlock]block
}

func (t *tables) reset() {
	*t = tables{pkeys: block{0xff, 0xff}}
	be.PutUint16(t.info[unicastCapacity:], uint16(firstMulticast))
	be.PutUint16(t.info[multicastCapacity:], multicastGroups)
	for lid := range firstMulticast {
		t.unicast[lid/blockSize][lid%blockSize] = noPort
	}
}

func (t *tables) route(to LID) Port {
	if to >= firstMulticast || to > LID(be.Uint16(t.info[unicastTop:])) {
		return noPort
	}
	return Port(t.unicast[to/blockSize][to%blockSize])
}

// members returns a mask with a bit for each port in a group.
func (t *tables) members(group LID) uint16 {
	i, top := group-firstMulticast, LID(be.Uint16(t.info[multicastTop:]))
	if i >= multicastGroups || top != 0 && group > top {
		return 0
	}
	return be.Uint16(t.multicast[i/masksInBlock][i%masksInBlock*2:])
}
