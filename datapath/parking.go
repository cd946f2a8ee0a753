package datapath

import (
	"bytes"

	"ipoibd/internal/packet"
)

// Bounds on the packets that wait for a next hop or a connection. They wait on the heap,
// so that dead peers cannot tie up send slots; when a place is full the newest is dropped.
const (
	maxParkedPackets, maxParkedBytes = 64, 192 << 10 // for one next hop or peer
	maxLotBytes                      = 8 << 20       // for one worker
)

type parkedPacket struct {
	offload packet.Offload
	bytes   []byte
	isFrame bool // made by the daemon, header and all
}

// parking holds what waits for one next hop or one lane.
type parking struct {
	packets []parkedPacket
	bytes   int
}

// parkingLot keeps all of a router's parkings within their bounds.
type parkingLot struct {
	packets, bytes int
}

// park adds a copy of p to a place, and reports whether there was room.
func (l *parkingLot) park(place *parking, p parkedPacket) bool {
	// A place gets no more than the lot has left, so that there is room for a newcomer.
	room := maxLotBytes - l.bytes
	if len(place.packets) == maxParkedPackets || place.bytes+len(p.bytes) > min(maxParkedBytes, room) {
		return false
	}
	p.bytes = bytes.Clone(p.bytes)
	place.packets = append(place.packets, p)
	place.bytes += len(p.bytes)
	l.packets++
	l.bytes += len(p.bytes)
	return true
}

// unpark empties a place, and returns what it held, oldest first.
func (l *parkingLot) unpark(place *parking) []parkedPacket {
	packets := place.packets
	l.packets -= len(packets)
	l.bytes -= place.bytes
	*place = parking{}
	return packets
}
