// Package mad holds what InfiniBand's management protocols share: the 256-byte management
// datagram (MAD), its header, and the port through which MADs come and go.
package mad

import "ipoibd/verbs"

// The sizes of a MAD and of its common header.
const (
	Len       = 256
	HeaderLen = 24
)

// BaseVersion is the only version of the header that InfiniBand defines.
const BaseVersion = 1

// Datagram is one MAD in wire form.
type Datagram [Len]byte

// Class names a management protocol.
type Class uint8

// The classes that IPoIB needs.
const (
	ClassSA Class = 0x03 // subnet administration
	ClassCM Class = 0x07 // communication management
)

// ClassVersion is the version of both classes.
const ClassVersion = 2

// Method is what a MAD asks for.
type Method uint8

// The methods. Every CM message is a Send, answers included.
const (
	MethodGet            Method = 0x01
	MethodSet            Method = 0x02
	MethodSend           Method = 0x03
	MethodDelete         Method = 0x15
	MethodGetResponse    Method = 0x81
	MethodDeleteResponse Method = 0x95
)

// IsResponse reports whether m answers a request, to which the transaction ID leads.
func (m Method) IsResponse() bool { return m&0x80 != 0 }

// Attribute is the kind of a MAD's contents. Each class has its own numbers.
type Attribute uint16

// Status is the outcome that a response reports. The high byte belongs to the class.
type Status uint16

// StatusBusy asks for the request to be sent again later.
const StatusBusy Status = 0x0001

// TID is a transaction ID. The kernel overwrites the high half of each one that is not
// sent in a response, so only the low half can be chosen.
type TID uint64

// Header is the start of every MAD.
type Header struct {
	Class        Class
	ClassVersion uint8
	Method       Method
	Status       Status
	TID          TID
	Attribute    Attribute
}

func (h *Header) layout(c Codec) {
	Field(c, 1, 0, 8, &h.Class)
	Field(c, 2, 0, 8, &h.ClassVersion)
	Field(c, 3, 0, 8, &h.Method)
	Field(c, 4, 0, 16, &h.Status)
	Field(c, 8, 0, 64, &h.TID)
	Field(c, 16, 0, 16, &h.Attribute)
}

// New returns a MAD with the given header and no contents.
func New(h Header) *Datagram {
	d := &Datagram{BaseVersion}
	h.layout(Encoder(d[:]))
	return d
}

// Header returns the header, or false if the base version is unknown.
func (d *Datagram) Header() (h Header, ok bool) {
	h.layout(Decoder(d[:]))
	return h, d[0] == BaseVersion
}

// Body returns what follows the header.
func (d *Datagram) Body() []byte { return d[HeaderLen:] }

// Address is the other end of a MAD: queue pair 1 of the port that it goes to or came from.
// The address of a received MAD can be used to answer it.
type Address struct {
	LID      verbs.LID // zero on RoCE
	SL       uint8
	PathBits uint8 // the low bits of our own LID

	Global       bool // there is a GRH with the fields below; always so on RoCE
	GID          verbs.GID
	HopLimit     uint8
	TrafficClass uint8
	FlowLabel    uint32
}

// AddressOf returns the address of the port at the end of a path.
func AddressOf(v verbs.AddressVector) Address {
	a := Address{LID: v.DLID, SL: v.SL, PathBits: v.SourcePathBits}
	if v.Global {
		a.Global, a.GID = true, v.DGID
		a.HopLimit, a.TrafficClass, a.FlowLabel = v.HopLimit, v.TrafficClass, v.FlowLabel
	}
	return a
}

// Port carries the MADs of one class for one local GID and partition. It is as unreliable
// as the wire and resends nothing. Neither method blocks or keeps the Datagram.
type Port interface {
	// Send transmits a MAD. An error concerns this MAD only.
	Send(to Address, d *Datagram) error
	// Receive fills d with a waiting MAD, if there is one. An error means that the port
	// is finished, as when its device is removed.
	Receive(d *Datagram) (from Address, ok bool, err error)
}
