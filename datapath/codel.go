package datapath

import (
	"math"
	"time"
)

// CoDel's usual terms (RFC 8289 §4.2, §4.3). A fabric's own round trip would allow shorter ones,
// but a forwarded flow may have come from anywhere, and sparse flows do not wait in this queue.
const codelTarget, codelInterval = 5 * time.Millisecond, 100 * time.Millisecond

// codelFloor is how many of the host's packets a flow may always have waiting. On a slow link one
// of 64 KiB outlasts the target by itself, and TCP needs a few behind a loss to repair it
// without a timeout.
const codelFloor = 4

// longestWait ends the wait of packets above the floor. CoDel would take minutes to master a flow
// that heeds no signal, or whose peer takes only a few messages a second.
const longestWait = time.Second

// verdict is what becomes of a packet that leaves its flow's queue.
type verdict uint8

const (
	passes    verdict = iota
	congested         // it is marked, or else dropped
	overdue           // it is dropped
)

// codel decides when a flow whose queue stands is told to slow down (RFC 8289).
type codel struct {
	standsAt         time.Time // when the present delay will have lasted an interval; zero: there is none
	signalAt         time.Time
	signalling       bool
	count, lastCount int // signals of this episode, and what it began with
}

// signals reports whether the packet that leaves now is to be marked or dropped.
func (c *codel) signals(now time.Time, delayed bool) bool {
	switch {
	case !delayed:
		c.standsAt, c.signalling = time.Time{}, false
		return false
	case c.standsAt.IsZero():
		c.standsAt = now.Add(codelInterval)
		return false
	case now.Before(c.standsAt), c.signalling && now.Before(c.signalAt):
		return false
	case c.signalling:
		c.count++
	default:
		// A queue that is soon back resumes at the rate that mastered it.
		added := c.count - c.lastCount
		c.count = 1
		if added > 1 && now.Sub(c.signalAt) < 16*codelInterval {
			c.count = added
		}
		c.signalling, c.lastCount = true, c.count
	}
	// The RFC counts from the time that was due, which after a peer's pause drops a whole train.
	c.signalAt = now.Add(time.Duration(float64(codelInterval) / math.Sqrt(float64(c.count))))
	return true
}
