package link

import "time"

// bell wakes the control goroutine. Rings that it has not heard yet count as one.
type bell chan struct{}

func (b bell) ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

// backoff spaces out attempts. Only a quiet spell resets it, not a success, so that
// something that breaks again at once cannot make us spin.
type backoff struct {
	first, limit time.Duration
	delay        time.Duration
	last         time.Time
}

// next returns the time of the next attempt.
func (b *backoff) next(now time.Time) time.Time {
	if now.Sub(b.last) > 5*b.limit {
		b.delay = 0
	}
	b.last, b.delay = now, min(max(2*b.delay, b.first), b.limit)
	return now.Add(b.delay)
}

// chore is work done on request: at once after a quiet spell, and for at most about a
// tenth of the time under a flood of requests.
type chore struct {
	at, notBefore time.Time
}

func (c *chore) request(now time.Time) {
	if c.at = now; now.Before(c.notBefore) {
		c.at = c.notBefore
	}
}

func (c *chore) done(began, ended time.Time) {
	const shortestRest, longestRest = 10 * time.Millisecond, 2 * time.Second
	c.at, c.notBefore = time.Time{}, ended.Add(min(max(9*ended.Sub(began), shortestRest), longestRest))
}
