package datapath

import (
	"time"

	"ipoibd/internal/deadline"
)

// A burst that finds its send queue full waits in the TUN queue. So does everything behind it, and
// therefore only for the first burstTime of an overload, which ends when the queue has not been
// full for burstGap.
const burstTime, burstGap = codelInterval, time.Second

// overload is a stretch of time in which a send queue was full again and again.
type overload struct{ first, last time.Time }

// patience returns until when reading should wait before it adds a packet that is cut into so
// many pieces. Zero means not at all: there is room, or the queue is stuck or simply too slow.
func (q *sendQueue) patience(packetLen, pieces int) time.Time {
	if q.takes(packetLen, pieces) || q.empty() && !q.pool.exhausted() {
		return time.Time{}
	}
	now, o := q.pool.now, &q.overload
	if now.Sub(o.last) > burstGap {
		o.first = now
	}
	o.last = now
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

// takes reports whether the pool has room for a packet in so many pieces.
func (q *sendQueue) takes(packetLen, pieces int) bool {
	const usualHeaders = 128
	size, slots := packetAt+packetLen, 1
	if pieces > 1 {
		size += pieces * (packetAt + usualHeaders + cacheLine)
		slots += size / slotSize
	}
	if (pieces > 1 || packetLen < minLonePacket) && q.packs(size) {
		slots = 0
	}
	return q.pool.buffers.allows(q.slots, slots) && q.pool.messages.allows(q.messages, pieces)
}
