package ibswitch

import (
	"encoding/binary"
	"net/netip"
)

var be = binary.BigEndian

// LID is a port's or a multicast group's address within the subnet.
type LID uint16

const (
	firstMulticast LID = 0xc000
	permissive     LID = 0xffff
)

// IsMulticast reports whether the LID is a group's.
func (l LID) IsMulticast() bool { return l >= firstMulticast && l != permissive }

// GUID names a port for good. It is the low half of the port's GID.
type GUID uint64

const (
	lrhSize  = 8
	grhSize  = 40
	bthSize  = 12
	dethSize = 8
	madSize  = 256
	icrcSize = 4

	managementVL = 15
	nextIsBTH    = 2
	nextIsGRH    = 3
	sendDatagram = 0x64
)

// Packet is an InfiniBand packet, from its local route header to its invariant CRC, which nobody computes.
type Packet []byte

// Parse returns the packet at the start of data, if that is long enough for what its headers promise.
func Parse(data []byte) (Packet, bool) {
	if len(data) < lrhSize {
		return nil, false
	}
	size := 4 * int(be.Uint16(data[4:])&0x7ff)
	if size > len(data) || size < Packet(data).transportOffset()+bthSize {
		return nil, false
	}
	return data[:size], true
}

// DLID returns the destination.
func (p Packet) DLID() LID { return LID(be.Uint16(p[2:])) }

// SLID returns the source.
func (p Packet) SLID() LID { return LID(be.Uint16(p[6:])) }

// SL returns the service level.
func (p Packet) SL() uint8 { return p[1] >> 4 }

// HasGRH reports whether there is a global route header.
func (p Packet) HasGRH() bool { return p[1]&3 == nextIsGRH }

// DGID returns the destination in the global route header, or the zero Addr if there is none.
func (p Packet) DGID() netip.Addr {
	if !p.HasGRH() {
		return netip.Addr{}
	}
	return netip.AddrFrom16([16]byte(p[lrhSize+24:]))
}

// Transport returns the base transport header and all that follows it.
func (p Packet) Transport() []byte { return p[p.transportOffset():] }

// MAD returns the management datagram in a packet for queue pair 0 or 1.
func (p Packet) MAD() (MAD, bool) {
	t := p.Transport()
	if t[0] != sendDatagram || be.Uint32(t[4:])&0xffffff > 1 || len(t) < bthSize+dethSize+madSize {
		return nil, false
	}
	return t[bthSize+dethSize:][:madSize], true
}

func (p Packet) isManagement() bool { return p[0]>>4 == managementVL }

func (p Packet) transportOffset() int {
	if p.HasGRH() {
		return lrhSize + grhSize
	}
	return lrhSize
}

// smpPacket wraps a copy of a subnet management datagram.
func smpPacket(from, to LID, m MAD) Packet {
	p := make(Packet, lrhSize+bthSize+dethSize+madSize+icrcSize)
	p[0], p[1] = managementVL<<4, nextIsBTH
	be.PutUint16(p[2:], uint16(to))
	be.PutUint16(p[4:], uint16(len(p)/4))
	be.PutUint16(p[6:], uint16(from))
	p[lrhSize] = sendDatagram
	be.PutUint16(p[lrhSize+2:], 0xffff) // the default partition
	copy(p[lrhSize+bthSize+dethSize:], m)
	return p
}
