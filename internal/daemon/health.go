package daemon

import (
	"fmt"
	"time"

	"ipoibd/internal/deadline"
)

const (
	// checkInterval is how often an idle daemon wakes, unless the watchdog wants more.
	checkInterval = 5 * time.Second
	stuckAfter    = 3 * checkInterval
)

// checkProgress feeds the watchdog on proof that the workers move. While there are none,
// getting here is the proof.
func (d *daemon) checkProgress(now time.Time) {
	if now.Before(d.checkAt) {
		return
	}
	interval := checkInterval
	if d.systemd.watchdog > 0 {
		interval = min(interval, d.systemd.watchdog/4)
	}
	d.checkAt = deadline.NextBeat(now, interval)
	if !d.link.Check(now) {
		d.missedChecks++
		return
	}
	d.missedChecks = 0
	moved := now // a copy, so that now is not put on the heap at every call
	d.progress.Store(&moved)
	d.systemd.feedWatchdog()
}

// Alive implements metrics.Source.
func (d *daemon) Alive() error {
	if still := time.Since(*d.progress.Load()); still > stuckAfter {
		return fmt.Errorf("a worker or the control loop has not moved for %v", still.Round(time.Second))
	}
	return nil
}
