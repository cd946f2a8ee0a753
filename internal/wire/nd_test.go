package wire

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"ipoibd/internal/packet"
)

const (
	solicitationVector = `60000000 0040 3a ff 20010db8000000000000000000000001 ff0200000000000000000001ff000002
		87 00 bfc8 00000000 20010db8000000000000000000000002
		01 03 0000 00 000011 00000000000000000000ffffc0000201
		fd 02 49504244 01 00 1293 000000000000`
	advertisementVector = `60000000 0030 3a ff 20010db8000000000000000000000002 20010db8000000000000000000000001
		88 00 5975 e0000000 20010db8000000000000000000000002
		02 03 0000 80 123456 fe800000000000000000000000000002`
	probeVector = `60000000 0018 3a ff 00000000000000000000000000000000 ff0200000000000000000001ff000002
		87 00 4ceb 00000000 20010db8000000000000000000000002`
)

// resealND returns a copy of pkt with its length and checksum put right.
func resealND(pkt []byte) []byte {
	pkt = slices.Clone(pkt)
	if len(pkt) >= 44 {
		binary.BigEndian.PutUint16(pkt[4:], uint16(len(pkt)-40))
		pkt[42], pkt[43] = 0, 0
		binary.BigEndian.PutUint16(pkt[42:], packet.Checksum(pkt[8:], 58+uint32(len(pkt)-40)))
	}
	return pkt
}

func TestNDVectors(t *testing.T) {
	one, two := netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("2001:db8::2")
	for digits, m := range map[string]*ND{
		solicitationVector: {Source: one, Destination: SolicitedNode(two), Target: two, Link: askerLink, Advert: Advert{Port: 4755}},
		probeVector:        {Source: netip.IPv6Unspecified(), Destination: SolicitedNode(two), Target: two},
		advertisementVector: {
			Advertisement: true, Router: true, Solicited: true, Override: true,
			Source: two, Destination: one, Target: two, Link: answererLink,
		},
	} {
		if got, ok := ParseND(vector(t, digits)); !ok || got != *m {
			t.Errorf("parsed %+v, %v; want %+v", got, ok, m)
		}
		if got := m.Bytes(); !bytes.Equal(got, vector(t, digits)) {
			t.Errorf("wrote %x; want %s", got, digits)
		}
	}
}

func TestNDOptions(t *testing.T) {
	for option, port := range map[string]uint16{
		"fd 03 49504244 02 ff 1293 0102030405060708090a0b0c0d0e": 4755, // a later version
		"fd 01 49504244 01 00":                   0,
		"fd 02 0102030405060708090a0b0c0d0e":     0, // another experiment
		"0e 01 010203040506":                     0, // a nonce
		"01 01 010203040506":                     0, // the option of solicitations
		"fe 02 49504244 01 00 1293 000000000000": 0,
	} {
		got, ok := ParseND(resealND(vector(t, advertisementVector+option)))
		if !ok || got.Link != answererLink || got.Advert.Port != port {
			t.Errorf("%s: got %+v, %v", option, got, ok)
		}
	}
}

func TestMalformedND(t *testing.T) {
	spoil := func(digits string, at int, octet byte) []byte {
		pkt := vector(t, digits)
		pkt[at] = octet
		return resealND(pkt)
	}
	corrupt := vector(t, probeVector)
	corrupt[63]++
	for name, pkt := range map[string][]byte{
		"bad checksum":              corrupt,
		"shorter than stated":       vector(t, solicitationVector)[:88],
		"no room for the target":    resealND(vector(t, probeVector)[:56]),
		"IPv4":                      spoil(solicitationVector, 0, 0x45),
		"an extension header":       spoil(solicitationVector, 6, 44),
		"forwarded":                 spoil(solicitationVector, 7, 254),
		"a redirect":                spoil(solicitationVector, 40, 137),
		"a code":                    spoil(solicitationVector, 41, 1),
		"a multicast target":        spoil(solicitationVector, 48, 0xff),
		"an option of length 0":     spoil(solicitationVector, 89, 0),
		"an option past the end":    spoil(solicitationVector, 89, 3),
		"part of an option":         resealND(vector(t, probeVector+"0e")),
		"an Ethernet address":       resealND(vector(t, advertisementVector+"02 01 020000000001")),
		"solicited, to a group":     spoil(advertisementVector, 24, 0xff),
		"a probe to another group":  spoil(probeVector, 36, 0),
		"a probe with link address": resealND(vector(t, probeVector+"01 03 0000 80 123456 fe800000000000000000000000000002")),
	} {
		if got, ok := ParseND(pkt); ok {
			t.Errorf("%s: accepted as %+v", name, got)
		}
	}
}

func FuzzND(f *testing.F) {
	for _, digits := range []string{solicitationVector, advertisementVector, probeVector} {
		f.Add(vector(f, digits))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, pkt := range [][]byte{b, resealND(b)} { // few mutations get past the checksum unaided
			if m, ok := ParseND(pkt); ok {
				if again, ok := ParseND(m.Bytes()); !ok || again != m {
					t.Fatalf("%+v became %+v, %v", m, again, ok)
				}
			}
		}
	})
}
