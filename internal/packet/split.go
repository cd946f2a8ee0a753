package packet

import "math"

// cut is the way in which a Splitter makes its pieces.
type cut uint8

const (
	cutDone cut = iota
	cutWhole
	cutTCP
	cutUDP
	cutIPv4
	cutIPv6
)

// A Splitter turns one packet into several finished ones. Start it with Segment or Fragment,
// then call Next until it returns 0; the packet must stay unchanged until then.
// The zero value yields nothing.
type Splitter struct {
	cut     cut
	headers []byte // what every piece repeats
	data    []byte // what is shared out among the pieces
	size    int    // how much of it each takes
	done    int    // how much of it has gone

	transport int // segments: the offset of the TCP or UDP header

	// Fragments. The packet may itself be one.
	offset int  // of data in the original packet
	more   bool // the original goes on after data

	// IPv6 fragments.
	link     int // the offset in headers of the field that must name the fragment header
	protocol uint8
	id       uint32
}

// Segment starts cutting an offloaded packet into TCP segments or UDP datagrams with complete checksums.
// It fails unless o is Segmented and fits pkt.
func (s *Splitter) Segment(o Offload, pkt []byte) bool {
	*s = Splitter{}
	l, ok := measure(pkt)
	if !ok {
		return false
	}
	n, ok := o.segmentHeaders(l, pkt)
	if !ok {
		return false
	}
	*s = Splitter{cut: cutTCP, headers: pkt[:n], data: pkt[n:], size: int(o.SegmentSize), transport: l.transport}
	if o.GSOType == GSOUDP {
		s.cut = cutUDP
	}
	return true
}

// Fragment starts cutting a packet, whose checksum is finished, into fragments of at most
// mtu bytes. One that fits is yielded as it is. id identifies an IPv6 packet that is not yet
// a fragment. Whether IP allows fragmenting is for the caller to decide; Fragment fails
// only if pkt is malformed or its headers leave no room.
func (s *Splitter) Fragment(pkt []byte, mtu int, id uint32) bool {
	*s = Splitter{}
	l, ok := measure(pkt)
	if !ok || mtu <= 0 {
		return false
	}
	pkt = pkt[:l.length]
	switch {
	case len(pkt) <= mtu:
		*s = Splitter{cut: cutWhole, data: pkt, size: len(pkt)}
		return true
	case l.ipv6:
		s.startIPv6(pkt, id)
	default:
		field := be.Uint16(pkt[ipv4Fragment:])
		*s = Splitter{
			cut: cutIPv4, headers: pkt[:l.transport], data: pkt[l.transport:],
			offset: int(field&ipv4OffsetMask) * 8, more: field&ipv4MoreFragments != 0,
		}
	}
	s.size = (mtu - s.overhead()) &^ 7
	if s.size <= 0 || s.offset+len(s.data) > math.MaxUint16 {
		*s = Splitter{}
		return false
	}
	return true
}

// startIPv6 finds the place of the fragment header: where one stands already,
// or else after the last header that routers read (RFC 8200 §4.5).
func (s *Splitter) startIPv6(pkt []byte, id uint32) {
	link, at := ipv6NextHeader, ipv6Len
	*s = Splitter{cut: cutIPv6, headers: pkt[:at], data: pkt[at:], link: link, protocol: pkt[link], id: id}
	for {
		protocol := pkt[link]
		n := extensionLen(protocol, pkt[at:])
		switch {
		case n == 0:
			return
		case protocol == protoFragment:
			field := be.Uint16(pkt[at+2:])
			s.headers, s.data, s.link, s.protocol = pkt[:at], pkt[at+n:], link, pkt[at]
			s.offset, s.more, s.id = int(field&ipv6OffsetMask), field&ipv6MoreFragments != 0, be.Uint32(pkt[at+4:])
			return
		case protocol == protoHopByHop, protocol == protoRouting:
			s.headers, s.data, s.link, s.protocol = pkt[:at+n], pkt[at+n:], at, pkt[at]
		}
		link, at = at, at+n
	}
}

// overhead is the number of bytes in front of each piece's data.
func (s *Splitter) overhead() int {
	if s.cut == cutIPv6 {
		return len(s.headers) + fragmentHeaderLen
	}
	return len(s.headers)
}

// Next writes the next packet to dst and returns its length, or 0 when none is left.
// dst must not overlap the original, and must hold WireLen or mtu bytes:
// a packet that does not fit ends the split.
func (s *Splitter) Next(dst []byte) int {
	data := s.data[s.done:min(s.done+s.size, len(s.data))]
	n := s.overhead() + len(data)
	if s.cut == cutDone || n > len(dst) {
		*s = Splitter{}
		return 0
	}
	piece, last := dst[:n], s.done+len(data) == len(s.data)
	copy(piece, s.headers)
	copy(piece[s.overhead():], data)
	switch s.cut {
	case cutTCP:
		s.sealSegment(piece)
		s.finishTCP(piece[s.transport:], last)
	case cutUDP:
		s.sealSegment(piece)
		s.finishUDP(piece[s.transport:])
	case cutIPv4:
		s.finishIPv4(piece, last)
	case cutIPv6:
		s.finishIPv6(piece, last)
	case cutWhole, cutDone:
	}
	s.done += len(data)
	if last {
		*s = Splitter{}
	}
	return n
}

func (s *Splitter) sealSegment(piece []byte) {
	if piece[0]>>4 == 6 {
		sealIPv6(piece)
		return
	}
	be.PutUint16(piece[ipv4ID:], be.Uint16(piece[ipv4ID:])+uint16(s.done/s.size))
	sealIPv4(piece, s.transport)
}

func (s *Splitter) finishTCP(tcp []byte, last bool) {
	be.PutUint32(tcp[tcpSequence:], be.Uint32(tcp[tcpSequence:])+uint32(s.done))
	if s.done > 0 {
		tcp[tcpFlags] &^= tcpCWR
	}
	if !last {
		tcp[tcpFlags] &^= tcpFIN | tcpPSH
	}
	be.PutUint16(tcp[tcpChecksum:], s.segmentChecksum(tcp))
}

func (s *Splitter) finishUDP(udp []byte) {
	be.PutUint16(udp[udpLength:], uint16(len(udp)))
	be.PutUint16(udp[udpChecksum:], nonZero(s.segmentChecksum(udp)))
}

// segmentChecksum sums a segment whose checksum field holds the whole packet's pseudo-header sum.
// Exchanging the length in that stays right under a routing header, which hides the final destination.
func (s *Splitter) segmentChecksum(segment []byte) uint16 {
	whole := uint16(len(s.headers) - s.transport + len(s.data))
	return Checksum(segment, uint32(^whole)+uint32(len(segment)))
}

func (s *Splitter) finishIPv4(piece []byte, last bool) {
	field := uint16((s.offset + s.done) / 8)
	if s.more || !last {
		field |= ipv4MoreFragments
	}
	be.PutUint16(piece[ipv4Fragment:], field)
	if s.done > 0 {
		blankUncopiedOptions(piece[ipv4Len:len(s.headers)])
	}
	sealIPv4(piece, len(s.headers))
}

// blankUncopiedOptions overwrites the IPv4 options that belong in the first fragment only.
func blankUncopiedOptions(options []byte) {
	const end, nop, copied = 0, 1, 0x80
	for len(options) > 0 && options[0] != end {
		n := 1
		if options[0] != nop {
			if len(options) < 2 || options[1] < 2 || int(options[1]) > len(options) {
				clear(options)
				return
			}
			n = int(options[1])
		}
		if options[0]&copied == 0 {
			for i := range n {
				options[i] = nop
			}
		}
		options = options[n:]
	}
}

func (s *Splitter) finishIPv6(piece []byte, last bool) {
	field := uint16(s.offset + s.done)
	if s.more || !last {
		field |= ipv6MoreFragments
	}
	piece[s.link] = protoFragment
	header := piece[len(s.headers):]
	header[0], header[1] = s.protocol, 0
	be.PutUint16(header[2:], field)
	be.PutUint32(header[4:], s.id)
	sealIPv6(piece)
}
