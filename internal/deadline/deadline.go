// Package deadline works with times of which the zero value means never, and keeps timers in order.
package deadline

import "time"

// Earliest returns the earlier of two deadlines.
func Earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// Due reports whether a deadline has been reached.
func Due(deadline, now time.Time) bool { return !deadline.IsZero() && !now.Before(deadline) }

// NextBeat returns the next multiple of period on the wall clock, so that chores whose periods
// divide each other wake the process together. One that ran just early is not due again at once.
func NextBeat(now time.Time, period time.Duration) time.Time {
	// Truncate would lose the monotonic reading.
	wait := period - now.Sub(now.Truncate(period))
	if wait < period/8 {
		wait += period
	}
	return now.Add(wait)
}
