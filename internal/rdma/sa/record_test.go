package sa

import (
	"encoding/hex"
	"reflect"
	"strings"
	"testing"

	"ipoibd/internal/rdma/mad"
	"ipoibd/verbs"
)

var everyField = route{
	lid: 0xc001, pkey: 0x8001, mtu: verbs.MTU2048, rate: 7, lifetime: 18,
	sl: 3, trafficClass: 0x68, hopLimit: 9, flowLabel: 0xabcde,
}

var vectors = []struct {
	message message
	wire    string
}{
	{message{method: mad.MethodGet, tid: 0x01020304, mask: pathDGID | pathSGID | pathPKey, record: &pathRecord{
		route: everyField, dgid: gid("fe80::2"), sgid: gid("fe80::1"), slid: 0x0405, reversible: true, count: 1,
	}}, `01 03 02 01 0000 0000 0000000001020304 0035 0000 00000000
		000000000000000000000000 0000000000000000 0000 0000 000000000000200c
		0000000000000000 fe800000000000000000000000000002 fe800000000000000000000000000001
		c001 0405 0abcde09 68 81 8001 0003 04 07 12`},
	{message{method: mad.MethodSet, tid: 0x01020304, mask: memberIdentity | memberParameters, record: &memberRecord{
		route: everyField, mgid: gid("ff12::2"), portGID: gid("fe80::1"), qkey: 0xb1b,
		mtuSelector: selectExactly, rateSelector: selectExactly, state: sendOnlyFullMember,
	}}, `01 03 02 02 0000 0000 0000000001020304 0038 0000 00000000
		000000000000000000000000 0000000000000000 0000 0000 00000000000173f7
		ff120000000000000000000000000002 fe800000000000000000000000000001
		00000b1b c001 84 68 8001 87 12 3abcde09 08`},
}

func TestLiteralBytes(t *testing.T) {
	for _, v := range vectors {
		var want mad.Datagram
		if _, err := hex.Decode(want[:], []byte(strings.Join(strings.Fields(v.wire), ""))); err != nil {
			t.Fatal(err)
		}
		if got := v.message.encode(); *got != want {
			t.Errorf("%T encodes as\n%x, want\n%x", v.message.record, *got, want)
		}
		if got, ok := decode(&want); !ok || !reflect.DeepEqual(got, v.message) {
			t.Errorf("decoded %+v, want %+v", got.record, v.message.record)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, v := range vectors {
		f.Add(v.message.encode()[:])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var d mad.Datagram
		copy(d[:], data)
		first, ok := decode(&d)
		if !ok {
			return
		}
		if second, _ := decode(first.encode()); !reflect.DeepEqual(first, second) {
			t.Errorf("%+v came back as %+v", first.record, second.record)
		}
	})
}
