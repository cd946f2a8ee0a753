package mad

import (
	"bytes"
	"testing"

	"ipoibd/verbs"
)

func TestHeader(t *testing.T) {
	h := Header{Class: ClassSA, ClassVersion: 2, Method: MethodGetResponse, Status: 0x0300, TID: 0x0102030405060708, Attribute: 0x35}
	want := Datagram{1, 3, 2, 0x81, 3, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0x35}
	if got := New(h); *got != want {
		t.Errorf("encoded as %x", got[:HeaderLen])
	}
	if got, ok := want.Header(); !ok || got != h {
		t.Errorf("decoded as %+v, %v", got, ok)
	}
	if _, ok := (&Datagram{2}).Header(); ok {
		t.Error("base version 2 was accepted")
	}
}

func TestFieldStaysWithinItsBits(t *testing.T) {
	wire, value := make([]byte, 4), uint32(0xfffabcde)
	Field(Encoder(wire), 0, 4, 20, &value)
	if !bytes.Equal(wire, []byte{0x0a, 0xbc, 0xde, 0}) {
		t.Errorf("encoded as %x", wire)
	}
	if Field(Decoder([]byte{0xfa, 0xbc, 0xde, 0xff}), 0, 4, 20, &value); value != 0xabcde {
		t.Errorf("decoded as %x", value)
	}
}

func TestAddressOfLocalPathHasNoGID(t *testing.T) {
	got := AddressOf(verbs.AddressVector{DLID: 7, SL: 2, SourcePathBits: 1, DGID: verbs.GID{0xfe}})
	if got != (Address{LID: 7, SL: 2, PathBits: 1}) {
		t.Errorf("%+v", got)
	}
}
