package datapath

import (
	"ipoibd/internal/packet"
	"ipoibd/internal/wire"
)

// A send slot is laid out so that a packet, read once, is in place for either kind of frame:
//
//	extended   header (4) | packet length (2) | offload header (10) | packet
//	RFC 4755                                        | header (4) | packet
const (
	recordAt = wire.HeaderLen + wire.RecordHeaderLen
	packetAt = recordAt + packet.OffloadLen
)

const recordOverhead = wire.RecordHeaderLen + packet.OffloadLen

// message is a send slot, and the frame in it.
type message struct {
	slot       slot
	buf        []byte
	start, end int
	lastRecord int  // where the last record starts, in an extension frame
	packets    int  // IP packets in the frame
	bytes      int  // their size
	open       bool // more records may be added, until it is posted
	next       *message
}

func (m *message) describeLast(offload packet.Offload, packetLen int) {
	wire.PutRecordHeader(m.buf[m.lastRecord:], packet.OffloadLen+packetLen)
	offload.Put(m.buf[m.lastRecord+wire.RecordHeaderLen:])
}

// coalesce makes a TCP packet part of the last one, if it continues that. A slow stream at a small
// MTU comes in short trains of segments, and each would cost the receiver a write.
func (m *message) coalesce(offload packet.Offload, bytes []byte) bool {
	start := m.lastRecord + recordOverhead
	offload, whole, ok := packet.Coalesce(packet.ParseOffload(m.buf[start-packet.OffloadLen:]), m.buf[start:m.end:maxMessage], offload, bytes)
	if ok {
		m.describeLast(offload, len(whole))
		m.end = start + len(whole)
		m.packets++
		m.bytes += len(bytes)
	}
	return ok
}

// sendPool is a worker's send slots. One, the landing, is always kept to read into.
type sendPool struct {
	first    slot
	messages []message
	free     []*message // a stack, so that the slots in use stay in cache
	landing  *message
}

func (p *sendPool) init(a arena, first slot, n int) {
	p.first, p.messages = first, make([]message, n)
	for i := range p.messages {
		m := &p.messages[i]
		m.slot = first + slot(i)
		m.buf = a.slot(m.slot)
		p.free = append(p.free, m)
	}
	p.landing = p.take()
}

func (p *sendPool) take() *message {
	m := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return m
}

func etherTypeOf(bytes []byte) wire.EtherType {
	if bytes[0]>>4 == 6 {
		return wire.TypeIPv6
	}
	return wire.TypeIPv4
}
