package packet

import (
	"bytes"
	"math"
)

// A Candidate is a received packet, examined for joining a Train.
type Candidate struct {
	offload Offload
	record  []byte // room for an offload header, then the packet
	layout
	headers int // where its data begins; zero if it cannot be joined
}

// Examine looks at the packet behind record's first OffloadLen bytes, for which Validate gave o.
// It may be joined if it is TCP with plain data or, where udp allows, UDP with a checksum, and if
// it has no IP options, extension headers or padding.
func (c *Candidate) Examine(o Offload, record []byte, udp bool) (joinable bool) {
	pkt := record[OffloadLen:]
	l, ok := measure(pkt)
	*c = Candidate{offload: o, record: record, layout: l}
	if !ok || o.GSOType != GSONone || l.fragment || l.length != len(pkt) || l.transport != len(c.fixedHeader()) {
		return false
	}
	headers, least := 0, 1
	switch upper := pkt[l.transport:]; {
	case l.protocol == protoTCP && len(upper) >= tcpLen && upper[tcpFlags]&^tcpPSH == tcpACK:
		headers, least = int(upper[tcpDataOffset]>>4)*4, tcpLen
	case l.protocol == protoUDP && udp && len(upper) >= udpLen && int(be.Uint16(upper[udpLength:])) == len(upper) &&
		be.Uint16(upper[udpChecksum:]) != 0 && !isTunnelPort(be.Uint16(upper[udpDestPort:])):
		headers = udpLen
	}
	if headers < least || l.transport+headers >= len(pkt) ||
		o.Partial() && (int(o.ChecksumStart) != l.transport || int(o.ChecksumOffset) != c.checksumOffset()) {
		return false
	}
	c.headers = l.transport + headers
	return true
}

// isTunnelPort knows VXLAN and Geneve, whose sockets in Linux before 6.9 may take joined datagrams for one.
func isTunnelPort(port uint16) bool { return port == 4789 || port == 8472 || port == 6081 }

func (c *Candidate) packet() []byte { return c.record[OffloadLen:] }

func (c *Candidate) data() []byte { return c.packet()[c.headers:] }

func (c *Candidate) fixedHeader() []byte {
	if c.ipv6 {
		return c.packet()[:ipv6Len]
	}
	return c.packet()[:ipv4Len]
}

func (c *Candidate) addresses() []byte {
	if c.ipv6 {
		return c.packet()[ipv6Source:ipv6Len]
	}
	return c.packet()[ipv4Source:ipv4Len]
}

func (c *Candidate) checksumOffset() int {
	if c.protocol == protoTCP {
		return tcpChecksum
	}
	return udpChecksum
}

func (c *Candidate) pushes() bool {
	return c.protocol == protoTCP && c.packet()[c.transport+tcpFlags]&tcpPSH != 0
}

// A Train joins successive packets of one TCP or UDP flow into one with a segmentation offload.
//
// The host may be a router, so cutting up the result must give the packets back: all but the last
// have the same size, and their headers differ only as segments' do. The host will not check the
// result's checksums, so a packet joins only if its own are right.
type Train struct {
	first   Candidate
	joined  []byte // a record, which is in use from the second packet on
	packets int
	ended   bool
	hosts   uint32 // the pseudo-header's sum without a length
}

// NewTrain returns an empty train, with room for the largest packet.
func NewTrain() *Train { return &Train{joined: make([]byte, 0, OffloadLen+math.MaxUint16)} }

// Start begins anew with a joinable packet, whose bytes must stay until Finish. A packet that
// remains alone is neither copied nor verified.
func (t *Train) Start(c *Candidate) {
	*t = Train{first: *c, joined: t.joined[:0], packets: 1}
	t.ended = c.pushes() || c.protocol == protoTCP && len(c.data()) < minSegmentSize
}

// Ended reports whether nothing more can join.
func (t *Train) Ended() bool { return t.ended }

// Precedes reports whether c may be of the train's flow, and so must not reach the host before it.
func (t *Train) Precedes(c *Candidate) bool {
	const portsLen = 4
	first := &t.first
	switch {
	case !bytes.Equal(first.addresses(), c.addresses()):
		return false
	case c.fragment || c.transport+portsLen > c.length:
		return true
	}
	return c.protocol == first.protocol && le.Uint32(c.packet()[c.transport:]) == le.Uint32(first.packet()[first.transport:])
}

// Add copies in the data of a packet that the train Precedes, if it is the next. Otherwise it changes nothing.
func (t *Train) Add(c *Candidate) bool {
	if t.ended || c.headers != t.first.headers || !t.continuedBy(c) {
		return false
	}
	if t.packets == 1 {
		t.hosts = uint32(^Checksum(c.addresses(), uint32(c.protocol)))
		if !t.intact(&t.first) {
			return false
		}
	}
	if !t.intact(c) {
		return false
	}
	if t.packets == 1 {
		t.joined = append(t.joined, t.first.record...)
	}
	t.joined = append(t.joined, c.data()...)
	t.packets++
	if c.pushes() {
		t.joined[OffloadLen+c.transport+tcpFlags] |= tcpPSH
	}
	size := len(t.first.data())
	t.ended = c.pushes() || len(c.data()) < size || len(t.joined) == cap(t.joined) ||
		c.protocol == protoUDP && t.packets == MaxUDPSegments
	return true
}

func (t *Train) continuedBy(c *Candidate) bool {
	a, b, size := t.first.packet(), c.packet(), len(t.first.data())
	had := t.packets * size
	if len(c.data()) > size || len(b)+had > math.MaxUint16 {
		return false
	}
	// The ID of a packet that cannot be fragmented means nothing (RFC 6864 §4.1), and often stays the same.
	fixedID := !c.ipv6 && be.Uint16(a[ipv4Fragment:])&ipv4DontFragment != 0 && sameBetween(a, b, ipv4ID, ipv4Fragment)
	step := t.packets
	if fixedID {
		step = 0
	}
	return ipFollows(a[:c.transport], b[:c.transport], step) &&
		(c.protocol == protoUDP || tcpFollows(a[c.transport:c.headers], b[c.transport:c.headers], had))
}

// intact verifies a packet's checksums. Of a partial one there is only the pseudo-header's sum to check.
func (t *Train) intact(c *Candidate) bool {
	pkt := c.packet()
	if !c.ipv6 && Checksum(pkt[:ipv4Len], 0) != 0 {
		return false
	}
	upper := pkt[c.transport:]
	pseudo := t.hosts + uint32(len(upper))
	if c.offload.Partial() {
		return be.Uint16(upper[c.checksumOffset():]) == fold(uint64(pseudo))
	}
	return Checksum(upper, pseudo) == 0
}

// Finish returns the train as one packet behind its offload header, and the number and the total
// size of those that it stands for.
func (t *Train) Finish() (record []byte, packets, size int) {
	first := &t.first
	if t.packets == 1 {
		first.offload.Put(first.record)
		return first.record, 1, first.length
	}
	o := Offload{
		Flags: FlagPartial, GSOType: GSOTCP4, HeaderLen: uint16(first.headers), SegmentSize: uint16(len(first.data())),
		ChecksumStart: uint16(first.transport), ChecksumOffset: uint16(first.checksumOffset()),
	}
	pkt := t.joined[OffloadLen:]
	upper := pkt[first.transport:]
	if first.ipv6 {
		o.GSOType = GSOTCP6
		sealIPv6(pkt)
	} else {
		sealIPv4(pkt, ipv4Len)
	}
	if first.protocol == protoUDP {
		o.GSOType = GSOUDP
		be.PutUint16(upper[udpLength:], uint16(len(upper)))
	}
	be.PutUint16(upper[o.ChecksumOffset:], fold(uint64(t.hosts)+uint64(len(upper))))
	o.Put(t.joined)
	return t.joined, t.packets, len(pkt) + (t.packets-1)*first.headers
}
