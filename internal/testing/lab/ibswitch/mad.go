package ibswitch

// MAD is a management datagram of 256 bytes. The switch reads them without the daemon's code, which it must judge.
type MAD []byte

// Class is a management protocol.
type Class uint8

// The classes that cross the switch.
const (
	ClassLIDRouted Class = 0x01 // subnet management
	ClassDirected  Class = 0x81 // subnet management, along a list of ports
	ClassSA        Class = 0x03 // subnet administration
	ClassCM        Class = 0x07 // communication management
)

// Method is what a MAD asks for.
type Method uint8

// The methods of subnet management and administration.
const (
	Get         Method = 0x01
	Set         Method = 0x02
	Trap        Method = 0x05
	GetTable    Method = 0x12
	Delete      Method = 0x15
	GetResponse Method = 0x81
)

func (m Method) isResponse() bool { return m&0x80 != 0 }

// Attribute is the kind of a MAD's contents. Each class has its own numbers.
type Attribute uint16

// The attributes of subnet administration that IPoIB uses.
const (
	PathRecord     Attribute = 0x35
	MCMemberRecord Attribute = 0x38
)

// The attributes of subnet management.
const (
	notice          Attribute = 0x02
	nodeDescription Attribute = 0x10
	nodeInfo        Attribute = 0x11
	switchInfo      Attribute = 0x12
	portInfo        Attribute = 0x15
	pkeyTable       Attribute = 0x16
	slToVLTable     Attribute = 0x17
	unicastTable    Attribute = 0x19
	multicastTable  Attribute = 0x1b
)

type status uint16

const (
	success      status = 0
	unsupported  status = 0x0c
	invalidValue status = 0x1c
	returning    status = 0x8000 // the direction of a directed route
)

// Offsets in a MAD.
const (
	madClass     = 1
	madMethod    = 3
	madStatus    = 4
	madTID       = 8
	madAttribute = 16
	madModifier  = 20

	smpHopPointer  = 6
	smpHopCount    = 7
	smpData        = 64
	smpInitialPath = 128
	smpReturnPath  = 192

	saTransferType  = 25
	saTransferFlags = 26
	saData          = 56
)

const blockSize = 64 // of an SMP's data, and of each of its paths

// Class returns the protocol.
func (m MAD) Class() Class { return Class(m[madClass]) }

// Method returns the method.
func (m MAD) Method() Method { return Method(m[madMethod]) }

// Attribute returns the kind of the contents.
func (m MAD) Attribute() Attribute { return Attribute(be.Uint16(m[madAttribute:])) }

func (m MAD) status() status   { return status(be.Uint16(m[madStatus:])) }
func (m MAD) modifier() uint32 { return be.Uint32(m[madModifier:]) }
func (m MAD) data() *block     { return (*block)(m[smpData:]) }

// controlsTransfer reports whether an SA MAD only acknowledges, or breaks off, part of a long answer.
func (m MAD) controlsTransfer() bool {
	const isActive, data = 1, 1
	return m[saTransferFlags]&isActive != 0 && m[saTransferType] != data
}

// block is the value of a subnet management attribute.
type block [blockSize]byte

// take copies the bits that a mask selects from another value.
func (b *block) take(from, mask *block) {
	for i := range b {
		b[i] = b[i]&^mask[i] | from[i]&mask[i]
	}
}
