package packet

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
)

var le = binary.LittleEndian

// Checksum returns the Internet checksum (RFC 1071) of b, to be stored big-endian.
// initial is added to the sum: 0, or a PseudoHeader. Over bytes that include
// a correct checksum the result is 0.
func Checksum(b []byte, initial uint32) uint16 {
	// The sum does not depend on byte order, so take the words as common processors
	// load them and swap the result once.
	return ^fold(uint64(bits.ReverseBytes16(fold(sumLittleEndian(b)))) + uint64(initial))
}

// PseudoHeader returns the sum of the pseudo-header that TCP, UDP and ICMPv6 cover,
// for an upper-layer message of the given length.
func PseudoHeader(source, destination netip.Addr, protocol uint8, length int) uint32 {
	// The prefix that As16 gives an IPv4 address sums to zero.
	src, dst := source.As16(), destination.As16()
	return uint32(^Checksum(src[:], 0)) + uint32(^Checksum(dst[:], 0)) + uint32(protocol) + uint32(fold(uint64(length)))
}

// sumLittleEndian returns the 64-bit ones' complement sum of b, padded with zeros.
func sumLittleEndian(b []byte) uint64 {
	// Each block is one chain of add-with-carry instructions. The carries out of the
	// chains are counted aside, so that the next block need not wait for the flag.
	var sum, carries, c uint64
	for len(b) >= 128 {
		sum, c = bits.Add64(sum, le.Uint64(b[0:]), 0)
		sum, c = bits.Add64(sum, le.Uint64(b[8:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[16:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[24:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[32:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[40:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[48:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[56:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[64:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[72:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[80:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[88:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[96:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[104:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[112:]), c)
		sum, c = bits.Add64(sum, le.Uint64(b[120:]), c)
		carries += c
		b = b[128:]
	}
	for len(b) >= 8 {
		sum, c = bits.Add64(sum, le.Uint64(b), 0)
		carries += c
		b = b[8:]
	}
	var tail uint64
	for i, octet := range b {
		tail |= uint64(octet) << (8 * i)
	}
	sum, c = bits.Add64(sum, tail+carries, 0)
	return sum + c
}

// fold reduces a ones' complement sum to 16 bits.
func fold(sum uint64) uint16 {
	sum = sum>>32 + sum&0xffffffff
	sum = sum>>16 + sum&0xffff
	sum = sum>>16 + sum&0xffff
	return uint16(sum>>16 + sum)
}
