package datapath

import (
	"time"

	"ipoibd/internal/deadline"
)

// A burst that finds its send queue full waits in the TUN queue. So does everything behind it, and
// therefore only for the first burstTime of an overload, which ends when the queue has not been
// full for burstGap, or sooner if it has run empty.
const burstTime, burstGap = codelInterval, time.Second

// overload is a stretch of time in which a send queue was full again and again.
type overload struct {
	first, last time.Time
	emptied     bool // since last
}

// patience returns until when reading should wait before it adds a packet that is cut into so
// many pieces. Zero means not at all: there is room, or the queue is stuck or simply too slow.
func (q *sendQueue) patience(packetLen, pieces int) time.Time {
	if q.takes(packetLen, pieces) || q.empty() && !q.pool.exhausted() {
		return time.Time{}
	}
	now, o := q.pool.now, &q.overload
	// A flood can see its whole window complete at once, but fills it again within a round trip.
	if gap := now.Sub(o.last); gap > burstGap || o.emptied && gap > 2*q.window.horizon() {
		o.first = now
	}
	o.last, o.emptied = now, false
	progressAt := q.window.progressAt
	if q.posted == 0 {
		progressAt = now // it has not had its chance
	}
	until := deadline.Earliest(o.first.Add(burstTime), progressAt.Add(2*q.window.horizon()))
	if !until.After(now) {
		return time.Time{}
	}
	return until
}

// footprint is how much a packet in so many pieces usually takes up.
func footprint(packetLen, pieces int) (size, slots int) {
	const usualHeaders = 128
	if size = packetAt + packetLen; pieces == 1 {
		return size, 1
	}
	size += pieces * (packetAt + usualHeaders + cacheLine)
	return size, 1 + size/slotSize
}

// assure lets an empty queue take all the pieces of its next packet, even from the pool's reserve.
func (q *sendQueue) assure(packetLen, pieces int) {
	if q.empty() {
		_, slots := footprint(packetLen, pieces)
		q.slots.assured, q.messages.assured = max(slots, q.leastSlots), max(pieces, q.leastSlots*messagesPerSlot)
	}
}

// takes reports whether the pool has room for a packet in so many pieces.
func (q *sendQueue) takes(packetLen, pieces int) bool {
	size, slots := footprint(packetLen, pieces)
	if (pieces > 1 || packetLen < minLonePacket) && q.packs(size) {
		slots = 0
	}
	return q.pool.buffers.allows(q.slots, slots) && q.pool.messages.allows(q.messages, pieces)
}
