package ibcm

import (
	"encoding/hex"
	"reflect"
	"strings"
	"testing"

	"ipoibd/internal/rdma/mad"
	"ipoibd/verbs"
)

// vectors has one of each message, with a different value in every field.
var vectors = []struct {
	message message
	wire    string // from the attribute ID on; the rest is zero
}{
	{&req{
		sender: 0x01020304, service: serviceLinux | 0x48, guid: 0x1112131415161718, qpn: 0x212223, psn: 0x313233,
		srq: true, transport: 1, retryCount: 6, rnrRetry: 5, acceptorTimeout: 20, diallerTimeout: 19, maxResends: 15,
		pkey: 0x8001, mtu: verbs.MTU2048, diallerLID: 0x4142, acceptorLID: 0x4344,
		diallerGID: verbs.GID{0xfe, 0x80, 15: 1}, acceptorGID: verbs.GID{0xfe, 0x80, 15: 2},
		flowLabel: 0xabcde, rate: 7, trafficClass: 0x68, hopLimit: 1, sl: 3, subnetLocal: true, ackTimeout: 18,
		private: [92]byte{0xaa, 91: 0xbb},
	}, `0010 0000 00000000
		01020304 00000000 1000000000000048 1112131415161718 00000000 00000000
		21222300 00000000 000000a2 3132339e 8001 45 f8 4142 4344
		fe800000000000000000000000000001 fe800000000000000000000000000002
		abcde007 68 01 38 90` + zeros(44) + "aa" + zeros(90) + "bb"},
	{&mra{ends: ends{1, 2}, about: aboutREP, timeout: 24}, "0011 0000 00000000 00000001 00000002 40 c0"},
	{
		&rej{ends: ends{1, 2}, about: aboutOther, reason: 28, infoLen: 8, info: [72]byte{0xcc}, private: [148]byte{0xaa, 147: 0xbb}},
		"0012 0000 00000000 00000001 00000002 80 10 001c cc" + zeros(71) + "aa" + zeros(146) + "bb",
	},
	{&rep{
		ends: ends{1, 2}, qpn: 0x212223, psn: 0x313233, ackDelay: 15, rnrRetry: 7, srq: true,
		guid: 0x1112131415161718, private: [196]byte{0xaa, 195: 0xbb},
	}, `0013 0000 00000000 00000001 00000002 00000000 21222300 00000000 31323300
		0000 78 f0 1112131415161718 aa` + zeros(194) + "bb"},
	{&rtu{ends: ends{1, 2}, private: [224]byte{0xaa}}, "0014 0000 00000000 00000001 00000002 aa"},
	{&dreq{ends: ends{1, 2}, recipientQPN: 0x212223}, "0015 0000 00000000 00000001 00000002 21222300"},
	{&drep{ends{1, 2}}, "0016 0000 00000000 00000001 00000002"},
}

func zeros(n int) string { return strings.Repeat("00", n) }

func TestLiteralBytes(t *testing.T) {
	for _, v := range vectors {
		var want mad.Datagram
		text := strings.Join(strings.Fields("01 07 02 03 0000 0000 0102030405060708"+v.wire), "")
		if _, err := hex.Decode(want[:], []byte(text)); err != nil {
			t.Fatal(err)
		}
		if got := encode(0x0102030405060708, v.message); *got != want {
			t.Errorf("%T encodes as\n%x, want\n%x", v.message, *got, want)
		}
		if tid, got, ok := decode(&want); !ok || tid != 0x0102030405060708 || !reflect.DeepEqual(got, v.message) {
			t.Errorf("decoded %x %+v, want %+v", tid, got, v.message)
		}
	}
}

func TestDecodeRefusesOtherProtocols(t *testing.T) {
	for name, offset := range map[string]int{"base version": 0, "class": 1, "class version": 2, "method": 3, "attribute": 17} {
		d := encode(1, &drep{})
		d[offset]++
		if _, _, ok := decode(d); ok {
			t.Errorf("a wrong %s was accepted", name)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, v := range vectors {
		f.Add(encode(1, v.message)[:])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var d mad.Datagram
		copy(d[:], data)
		tid, first, ok := decode(&d)
		if !ok {
			return
		}
		if _, second, _ := decode(encode(tid, first)); !reflect.DeepEqual(first, second) {
			t.Errorf("%+v came back as %+v", first, second)
		}
	})
}
