// Package deadline works with times of which the zero value means never.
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
