package packet

import "math"

// OffloadLen is the size of struct virtio_net_hdr, which is little-endian on the wire and on TUN.
const OffloadLen = 10

// The values of Offload.Flags.
const (
	FlagPartial   = 0x01 // the checksum is still to be completed
	FlagDataValid = 0x02 // the sender's adapter verified the checksum
)

// The values of Offload.GSOType.
const (
	GSONone = 0x00
	GSOTCP4 = 0x01
	GSOTCP6 = 0x04
	GSOUDP  = 0x05 // datagrams of either family, each with a UDP header of its own
	GSOECN  = 0x80 // added to either TCP type when the packet has CWR set
)

// The TCP header (RFC 9293 §3.1).
const (
	tcpLen = 20

	tcpSequence   = 4
	tcpDataOffset = 12
	tcpFlags      = 13
	tcpChecksum   = 16

	tcpFIN = 0x01
	tcpPSH = 0x08
	tcpCWR = 0x80
)

// The UDP header (RFC 768).
const (
	udpLen = 8

	udpDestPort = 2
	udpLength   = 4
	udpChecksum = 6
)

// MaxUDPSegments is the most datagrams that every kernel with UDP segmentation takes in one packet.
const MaxUDPSegments = 64

const (
	// minSegmentSize is the least that Linux's TCP sends: an MSS of 48 with 40 bytes of options.
	minSegmentSize = 8
	// usualHeaderLen covers the headers of nearly every packet, a tunnel's included.
	usualHeaderLen = 128
)

// Offload is the work that remains to be done on a packet. The zero value means none.
//
// A partial checksum covers the packet from ChecksumStart on and lies ChecksumOffset
// bytes further, where the sum of the whole packet's pseudo-header stands meanwhile.
type Offload struct {
	Flags, GSOType                                        uint8
	HeaderLen, SegmentSize, ChecksumStart, ChecksumOffset uint16
}

// ParseOffload reads a virtio_net_hdr. From too few bytes it makes one that Validate refuses.
func ParseOffload(b []byte) Offload {
	if len(b) < OffloadLen {
		return Offload{Flags: math.MaxUint8}
	}
	return Offload{
		Flags: b[0], GSOType: b[1],
		HeaderLen: le.Uint16(b[2:]), SegmentSize: le.Uint16(b[4:]),
		ChecksumStart: le.Uint16(b[6:]), ChecksumOffset: le.Uint16(b[8:]),
	}
}

// Put writes o to b, which must hold OffloadLen bytes.
func (o Offload) Put(b []byte) {
	_ = b[OffloadLen-1]
	b[0], b[1] = o.Flags, o.GSOType
	le.PutUint16(b[2:], o.HeaderLen)
	le.PutUint16(b[4:], o.SegmentSize)
	le.PutUint16(b[6:], o.ChecksumStart)
	le.PutUint16(b[8:], o.ChecksumOffset)
}

// Segmented reports whether the packet stands for several TCP segments or UDP datagrams.
func (o Offload) Segmented() bool { return o.segmentedTCP() || o.GSOType == GSOUDP }

func (o Offload) segmentedTCP() bool {
	typ := o.GSOType &^ GSOECN
	return typ == GSOTCP4 || typ == GSOTCP6
}

// Partial reports whether the packet's checksum is still to be completed.
func (o Offload) Partial() bool { return o.Flags&FlagPartial != 0 }

// Validate checks a peer's header against its packet, and returns one that is safe to write
// to TUN. That has HeaderLen set for every packet: without it the kernel allocates
// a large one in a single piece.
func (o Offload) Validate(pkt []byte) (Offload, bool) {
	l, ok := measure(pkt)
	if !ok || o.Flags&^(FlagPartial|FlagDataValid) != 0 {
		return Offload{}, false
	}
	safe := Offload{HeaderLen: uint16(min(len(pkt), usualHeaderLen))}
	if o.Partial() {
		// The start may lie beyond the transport header: a tunnel leaves the inner checksum
		// open. Padding is refused, as the kernel would trim it from under the offsets.
		end := o.checksumEnd()
		if l.length != len(pkt) || int(o.ChecksumStart) < l.transport || end > min(len(pkt), math.MaxUint16) {
			return Offload{}, false
		}
		safe.Flags, safe.ChecksumStart, safe.ChecksumOffset = FlagPartial, o.ChecksumStart, o.ChecksumOffset
		safe.HeaderLen = max(safe.HeaderLen, uint16(end))
	}
	if o.GSOType == GSONone {
		return safe, true
	}
	headers, ok := o.segmentHeaders(l, pkt)
	if !ok || o.GSOType == GSOUDP && o.Segments(pkt) > MaxUDPSegments {
		return Offload{}, false
	}
	if len(pkt)-headers > int(o.SegmentSize) {
		safe.GSOType, safe.SegmentSize, safe.HeaderLen = o.GSOType, o.SegmentSize, uint16(headers)
	}
	return safe, true
}

// WireLen returns the length of the longest IP packet that pkt becomes.
func (o Offload) WireLen(pkt []byte) int {
	headers, ok := o.headerEnd(pkt)
	if !ok {
		return len(pkt)
	}
	return min(len(pkt), headers+int(o.SegmentSize))
}

// Segments returns the number of IP packets that pkt becomes.
func (o Offload) Segments(pkt []byte) int {
	headers, ok := o.headerEnd(pkt)
	if !ok {
		return 1
	}
	size := int(o.SegmentSize)
	return max(1, (len(pkt)-headers+size-1)/size)
}

// FinishChecksum completes a partial checksum in place, and does nothing if there is none.
// It fails if the offsets lie outside pkt.
func FinishChecksum(o Offload, pkt []byte) bool {
	if !o.Partial() {
		return true
	}
	end := o.checksumEnd()
	if end > len(pkt) {
		return false
	}
	be.PutUint16(pkt[end-2:], nonZero(Checksum(pkt[o.ChecksumStart:], 0)))
	return true
}

// nonZero gives a checksum of 0 as the other zero, since UDP takes 0 for "no checksum".
func nonZero(sum uint16) uint16 {
	if sum == 0 {
		return 0xffff
	}
	return sum
}

func (o Offload) checksumEnd() int { return int(o.ChecksumStart) + int(o.ChecksumOffset) + 2 }

// segmentHeaders checks that pkt is the TCP or UDP packet that o takes it for, and returns
// the length of the headers that each segment repeats.
func (o Offload) segmentHeaders(l layout, pkt []byte) (int, bool) {
	if l.fragment || l.length != len(pkt) || !o.Partial() || int(o.ChecksumStart) != l.transport {
		return 0, false
	}
	end, ok := o.headerEnd(pkt)
	if o.GSOType == GSOUDP {
		return end, ok && l.protocol == protoUDP && o.ChecksumOffset == udpChecksum &&
			int(be.Uint16(pkt[l.transport+udpLength:])) == len(pkt)-l.transport
	}
	return end, ok && l.protocol == protoTCP && o.ChecksumOffset == tcpChecksum && l.ipv6 == (o.GSOType&^GSOECN == GSOTCP6)
}

// headerEnd returns the offset of the TCP or UDP payload, if pkt can be cut as o asks.
func (o Offload) headerEnd(pkt []byte) (int, bool) {
	start := int(o.ChecksumStart)
	if o.GSOType == GSOUDP {
		return start + udpLen, o.SegmentSize > 0 && start+udpLen <= len(pkt)
	}
	if !o.segmentedTCP() || o.SegmentSize < minSegmentSize || start+tcpLen > len(pkt) {
		return 0, false
	}
	end := start + int(pkt[start+tcpDataOffset]>>4)*4
	return end, start+tcpLen <= end && end <= len(pkt)
}
