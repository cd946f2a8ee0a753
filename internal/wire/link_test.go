package wire

import (
	"bytes"
	"net/netip"
	"testing"

	"ipoibd/verbs"
)

func TestHeaderVectors(t *testing.T) {
	for typ, digits := range map[EtherType]string{TypeIPv4: "0800 0000", TypeARP: "0806 0000", TypeIPv6: "86dd 0000"} {
		frame := vector(t, "ffffffff 45")
		if PutHeader(frame, typ); !bytes.Equal(frame, vector(t, digits+"45")) {
			t.Errorf("%#x is written as %x", typ, frame)
		}
		frame[3] = 1 // reserved, and ignored on receipt
		if got, payload, ok := ParseHeader(frame); !ok || got != typ || !bytes.Equal(payload, []byte{0x45}) {
			t.Errorf("%x is read as %#x, %x, %t", frame, got, payload, ok)
		}
	}
	if _, _, ok := ParseHeader(vector(t, "080000")); ok {
		t.Error("three bytes pass for a header")
	}
}

func TestLinkAddrVectors(t *testing.T) {
	gid := verbs.GID(netip.MustParseAddr("fe80::2:c903:1:2").As16())
	const gidDigits = "fe800000000000000002c90300010002"
	for digits, addr := range map[string]LinkAddr{
		"00 000048": {QPN: 0x48, GID: gid},
		"80 abcdef": {RC: true, QPN: 0xabcdef, GID: gid},
	} {
		want := [LinkAddrLen]byte(vector(t, digits+gidDigits))
		if got := addr.Bytes(); got != want {
			t.Errorf("%v is written as %x", addr, got)
		}
		want[0] |= 0x7f // UC and the reserved flags
		if got := ParseLinkAddr(want); got != addr {
			t.Errorf("%x is read as %+v", want, got)
		}
	}
}

func TestGroupVectors(t *testing.T) {
	for _, c := range []struct {
		pkey        verbs.PKey
		group, mgid string
	}{
		{0xffff, "", "ff12:401b:ffff::ffff:ffff"},
		{0x0001, "", "ff12:401b:8001::ffff:ffff"},
		{0x8000, "224.0.0.2", "ff12:401b:8000::2"},
		{0xffff, "239.255.255.250", "ff12:401b:ffff::fff:fffa"},
		{0x8000, "ff02::2", "ff12:601b:8000::2"},
		{0x7fff, "ff02::1:ff12:3456", "ff12:601b:ffff::1:ff12:3456"},
		{0xffff, "ff3e:1:2:3:4:5:6:7", "ff12:601b:ffff:3:4:5:6:7"},
	} {
		got := Groups{PKey: c.pkey}.Broadcast()
		if c.group != "" {
			got = Groups{PKey: c.pkey}.Multicast(netip.MustParseAddr(c.group))
		}
		if got.String() != c.mgid {
			t.Errorf("%q under %#x is %v, not %s", c.group, c.pkey, got, c.mgid)
		}
	}
}

func FuzzLinkAddr(f *testing.F) {
	f.Add(vector(f, "ff123456 fe800000000000000000000000000002"))
	f.Fuzz(func(t *testing.T, b []byte) {
		var raw [LinkAddrLen]byte
		copy(raw[:], b)
		got := ParseLinkAddr(raw).Bytes()
		if raw[0] &= flagRC; got != raw {
			t.Errorf("%x comes back as %x", raw, got)
		}
	})
}
