package wire

import (
	"bytes"
	"testing"
)

const (
	noOffload     = " 00000000 00000000 0000 "
	recordsVector = "88b5 0001  0002" + noOffload + "aabb  0000" + noOffload + " 0001" + noOffload + "cc"
)

func TestExtensionVectors(t *testing.T) {
	for kind, digits := range map[Kind]string{
		KindRecords: "88b5 0001", KindProbe: "88b5 0002", KindEchoRequest: "88b5 0003", KindEchoReply: "88b5 0004",
	} {
		frame := make([]byte, HeaderLen)
		PutExtensionHeader(frame, kind)
		if typ, _, _ := ParseHeader(frame); !bytes.Equal(frame, vector(t, digits)) || typ != TypeExtension || ExtensionKind(frame) != kind {
			t.Errorf("kind %d is written as %x", kind, frame)
		}
	}
}

func TestRecordVectors(t *testing.T) {
	payload := vector(t, recordsVector)[HeaderLen:]
	for _, want := range []string{"\xaa\xbb", "", "\xcc"} {
		record, rest, ok := NextRecord(payload)
		if !ok || string(record) != string(vector(t, noOffload))+want {
			t.Fatalf("%x begins with %x, %t", payload, record, ok)
		}
		payload = rest
	}
	for _, digits := range []string{"", "00", "0000 00", "0002" + noOffload + "aa", "ffff" + noOffload + "aa"} {
		if _, _, ok := NextRecord(vector(t, digits)); ok {
			t.Errorf("%s passes for a record", digits)
		}
	}
	header := make([]byte, RecordHeaderLen)
	if PutRecordHeader(header, 65530); !bytes.Equal(header, vector(t, "fff0")) {
		t.Errorf("65530 is written as %x", header)
	}
}

func TestEchoVectors(t *testing.T) {
	const id, shortest = 0x0102030405060708, "88b5 0003 0102030405060708"
	for size, digits := range map[int]string{0: shortest, 10: shortest + "0000"} {
		frame := EchoFrame(KindEchoRequest, id, size)
		if got, ok := ParseEcho(frame[HeaderLen:]); !bytes.Equal(frame, vector(t, digits)) || !ok || got != id {
			t.Errorf("an echo of %d bytes is %x, and is read as %x", size, frame, got)
		}
	}
	if _, ok := ParseEcho(make([]byte, 7)); ok {
		t.Error("seven bytes pass for an echo")
	}
}

func FuzzFrame(f *testing.F) {
	f.Add(vector(f, recordsVector))
	f.Add(EchoFrame(KindEchoReply, 1, 9))
	f.Fuzz(func(t *testing.T, frame []byte) {
		_, payload, ok := ParseHeader(frame)
		if !ok {
			return
		}
		if id, ok := ParseEcho(payload); ok && !bytes.HasPrefix(frame[2:], EchoFrame(ExtensionKind(frame), id, 0)[2:]) {
			t.Errorf("%x is read as echo %x", frame, id)
		}
		var rebuilt []byte
		for record, rest, ok := NextRecord(payload); ok; record, rest, ok = NextRecord(rest) {
			var header [RecordHeaderLen]byte
			PutRecordHeader(header[:], len(record))
			rebuilt = append(append(rebuilt, header[:]...), record...)
		}
		if !bytes.HasPrefix(payload, rebuilt) {
			t.Errorf("the records of %x come back as %x", payload, rebuilt)
		}
	})
}
