package wire

import "encoding/binary"

// Kind says what a frame of TypeExtension holds. It takes the header's reserved bytes.
type Kind uint16

// The kinds of extension frame.
const (
	KindRecords     Kind = iota + 1 // one or more records, each an IP packet with its offload header
	KindProbe                       // nothing: the acknowledgement is the answer
	KindEchoRequest                 // an EchoID, then padding
	KindEchoReply                   // the same
)

// PutExtensionHeader writes the header of an extension frame.
func PutExtensionHeader(frame []byte, kind Kind) {
	binary.BigEndian.PutUint32(frame, uint32(TypeExtension)<<16|uint32(kind))
}

// ExtensionKind returns the kind of a frame that ParseHeader found to be of TypeExtension.
func ExtensionKind(frame []byte) Kind { return Kind(binary.BigEndian.Uint16(frame[2:])) }

// A record is an offload header and an IP packet, behind the packet's length. That takes two
// bytes so that a packet of the default MTU makes a message of exactly 64 KiB: one byte more
// would cost a further packet on the wire.
const (
	RecordHeaderLen = 2
	MaxRecordPacket = 0xffff

	recordOffloadLen = 10
)

// PutRecordHeader starts a record of n bytes, its offload header included.
func PutRecordHeader(b []byte, n int) { binary.BigEndian.PutUint16(b, uint16(n-recordOffloadLen)) }

// NextRecord splits the first record off the payload of a KindRecords frame.
func NextRecord(payload []byte) (record, rest []byte, ok bool) {
	if len(payload) < RecordHeaderLen {
		return nil, nil, false
	}
	n, rest := recordOffloadLen+int(binary.BigEndian.Uint16(payload)), payload[RecordHeaderLen:]
	if n > len(rest) {
		return nil, nil, false
	}
	return rest[:n], rest[n:], true
}

// EchoID pairs an echo reply with its request.
type EchoID uint64

// MinEchoSize is the shortest payload of an echo frame.
const MinEchoSize = 8

// EchoFrame returns an echo request or reply whose payload has size bytes.
func EchoFrame(kind Kind, id EchoID, size int) []byte {
	frame := make([]byte, HeaderLen+max(size, MinEchoSize))
	PutExtensionHeader(frame, kind)
	binary.BigEndian.PutUint64(frame[HeaderLen:], uint64(id))
	return frame
}

// ParseEcho reads the payload of an echo frame.
func ParseEcho(payload []byte) (EchoID, bool) {
	if len(payload) < MinEchoSize {
		return 0, false
	}
	return EchoID(binary.BigEndian.Uint64(payload)), true
}
