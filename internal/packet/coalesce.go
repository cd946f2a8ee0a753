package packet

import (
	"bytes"
	"math"
)

const tcpACK = 0x10

// Coalesce appends the payload of next to first, within first's capacity, if the two are successive
// parts of one TCP stream and at least one is Segmented. Cutting up the result gives the same
// segments as cutting up both, except that only the last keeps PSH (RFC 9293 §3.9.1.2).
// Otherwise it changes nothing.
func Coalesce(firstOffload Offload, first []byte, nextOffload Offload, next []byte) (Offload, []byte, bool) {
	joined := firstOffload
	if !joined.Segmented() {
		joined = nextOffload
	}
	if !joined.segmentedTCP() || joined.GSOType&GSOECN != 0 {
		return Offload{}, nil, false
	}
	headers, firstOK := joined.coalescible(firstOffload, first)
	nextHeaders, nextOK := joined.coalescible(nextOffload, next)
	if !firstOK || !nextOK || headers != nextHeaders {
		return Offload{}, nil, false
	}
	had, added, size := len(first)-headers, len(next)-headers, int(joined.SegmentSize)
	transport := int(joined.ChecksumStart)
	tcp, nextTCP := first[transport:headers], next[transport:headers]
	if had%size != 0 || len(first)+added > min(cap(first), math.MaxUint16) ||
		!ipFollows(first[:transport], next[:transport], had/size) || !tcpFollows(tcp, nextTCP, had) {
		return Offload{}, nil, false
	}

	whole := first[:len(first)+added]
	copy(whole[len(first):], next[headers:])
	tcp[tcpFlags] |= nextTCP[tcpFlags]
	// The field holds the pseudo-header's sum, of which only the length changes.
	be.PutUint16(tcp[tcpChecksum:], ^Checksum(tcp[tcpChecksum:tcpChecksum+2], uint32(added)))
	if joined.GSOType == GSOTCP4 {
		sealIPv4(whole, transport)
	} else {
		sealIPv6(whole)
	}
	return joined, whole, true
}

// coalescible returns the length of pkt's headers, if it is TCP with data that o could stand for.
// own is the header that it came with.
func (o Offload) coalescible(own Offload, pkt []byte) (headers int, ok bool) {
	l, ok := measure(pkt)
	if !ok || !own.Partial() || own.ChecksumStart != o.ChecksumStart || own.ChecksumOffset != o.ChecksumOffset {
		return 0, false
	}
	headers, ok = o.segmentHeaders(l, pkt)
	if own.GSOType == GSONone {
		ok = ok && len(pkt)-headers <= int(o.SegmentSize)
	} else {
		ok = ok && own.GSOType == o.GSOType && own.SegmentSize == o.SegmentSize
	}
	return headers, ok && headers < len(pkt)
}

// ipFollows reports whether b is the IP header that comes so many segments after a.
func ipFollows(a, b []byte, segments int) bool {
	if a[0]>>4 == 6 {
		return sameBetween(a, b, 0, ipv6PayloadLen) && sameBetween(a, b, ipv6NextHeader, len(a))
	}
	return be.Uint16(b[ipv4ID:]) == be.Uint16(a[ipv4ID:])+uint16(segments) && sameBetween(a, b, 0, ipv4TotalLen) &&
		sameBetween(a, b, ipv4Fragment, ipv4Checksum) && sameBetween(a, b, ipv4Source, len(a))
}

// tcpFollows reports whether b is the TCP header that comes so many bytes of plain data after a.
func tcpFollows(a, b []byte, data int) bool {
	return be.Uint32(b[tcpSequence:]) == be.Uint32(a[tcpSequence:])+uint32(data) &&
		a[tcpFlags]&^tcpPSH == tcpACK && b[tcpFlags]&^tcpPSH == tcpACK &&
		sameBetween(a, b, 0, tcpSequence) && sameBetween(a, b, tcpSequence+4, tcpFlags) &&
		sameBetween(a, b, tcpFlags+1, tcpChecksum) && sameBetween(a, b, tcpChecksum+2, len(a))
}

func sameBetween(a, b []byte, from, to int) bool { return bytes.Equal(a[from:to], b[from:to]) }
