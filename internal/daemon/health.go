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
	d.iface.groups.request(now) // some joins are never announced by IGMP or MLD
	if d.fabric.node != nil && !d.fabric.node.WorkersMoved() {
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

// problems lists what is wrong outside the node.
func (d *daemon) problems() (problems []string) {
	if i := &d.iface; i.damage != "" {
		outlook := "a repair is due"
		if i.repairError != "" {
			outlook = "the repair failed: " + i.repairError
		}
		problems = append(problems, fmt.Sprintf("interface %s is out of order: %s; %s", d.config.Interface, i.damage, outlook))
	}
	if err := d.iface.device.CheckNamespace(); err != nil {
		problems = append(problems, err.Error())
	}
	if d.fabric.node == nil && !d.iface.gone {
		problems = append(problems, "waiting to open the RDMA port: "+d.fabric.problem.Error())
	}
	if d.missedChecks > 1 {
		problems = append(problems, "a worker has stopped answering: restart the daemon")
	}
	return problems
}
