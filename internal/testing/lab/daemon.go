package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"ipoibd/internal/report/status"
)

// Daemon is the real ipoibd, built from this tree, running in a guest. A panic in it fails the test.
type Daemon struct {
	*Process
}

// DaemonBinary builds ipoibd. Calling it before booting keeps the build out of the machine's lock.
func DaemonBinary(t TB) string {
	t.Helper()
	return Build(t, "./cmd/ipoibd")
}

// InstallDaemon puts ipoibd on the guest's PATH, and returns its path there.
func (g *Guest) InstallDaemon() string {
	g.t.Helper()
	return g.Install(DaemonBinary(g.t))
}

// StartDaemon starts ipoibd with these flags and waits until it is healthy. Unless the flags say "native",
// it loads rdma_ucm first.
func (g *Guest) StartDaemon(format string, args ...any) *Daemon {
	g.t.Helper()
	flags := fmt.Sprintf(format, args...)
	if !strings.Contains(flags, "native") && !strings.Contains(g.ReadFile("/proc/modules"), "rdma_ucm ") {
		g.Run("modprobe rdma_ucm")
	}
	return g.LaunchDaemon("%s", flags).AwaitReady()
}

// LaunchDaemon starts ipoibd, and neither loads modules nor waits. For a guest in a namespace,
// it passes --netns and keeps the daemon in the first one, where the RDMA device is.
func (g *Guest) LaunchDaemon(format string, args ...any) *Daemon {
	g.t.Helper()
	flags := fmt.Sprintf(format, args...)
	if g.netns != "" {
		flags += " --netns " + g.netns
	}
	return AsDaemon(g.In("").Start("%s %s", g.InstallDaemon(), flags))
}

// AsDaemon adopts an ipoibd that was started some other way, such as through setpriv.
func AsDaemon(p *Process) *Daemon {
	p.guest.t.Cleanup(func() {
		s, _ := p.watch("", 0) // nothing if the guest is off
		if crash := strings.Index(s.Output, "\ngoroutine "); crash >= 0 && s.Code == 2 {
			p.guest.t.Errorf("%v: the daemon crashed:\n%.4000s", p.guest, s.Output[max(0, crash-500):])
		}
	})
	return &Daemon{p}
}

// Again starts a new daemon by the same command line, and does not wait for it.
func (d *Daemon) Again() *Daemon {
	d.guest.t.Helper()
	d.guest.InstallDaemon()
	return AsDaemon(d.guest.Start("%s", d.line))
}

// AwaitReady waits until the daemon has its RDMA port open and calls itself healthy.
func (d *Daemon) AwaitReady() *Daemon {
	d.guest.t.Helper()
	d.state("\n", 2*time.Second) // asking before its first line of log would only slow its start
	d.Await(CommandTimeout, "healthy", func(s status.Status) bool { return s.Healthy && s.Device != "" })
	return d
}

// Await waits for a status that meets a condition, which what describes, and returns it.
func (d *Daemon) Await(timeout time.Duration, what string, met func(status.Status) bool) (s status.Status) {
	t := d.guest.t
	t.Helper()
	Eventually(t, timeout, func() (err error) {
		t.Helper()
		if state := d.state("", 0); state.Exited {
			t.Fatalf("%v: the daemon ended with status %d before it was %s", d.guest, state.Code, what)
		}
		if s, err = d.TryStatus(); err == nil && !met(s) {
			text, _ := json.Marshal(s) // it came from JSON
			err = fmt.Errorf("%v: the daemon is not %s: %.4000s", d.guest, what, text)
		}
		return err
	})
	return s
}

// Command runs a subcommand, such as "reload", against this daemon.
func (d *Daemon) Command(format string, args ...any) (string, error) {
	return d.guest.Try("ipoibd %s --pid %d", fmt.Sprintf(format, args...), d.PID)
}

// TryStatus runs `ipoibd status --json`. An unhealthy daemon is no error.
func (d *Daemon) TryStatus() (s status.Status, err error) {
	out, runErr := d.Command("status --json")
	if err := json.NewDecoder(strings.NewReader(out)).Decode(&s); err != nil {
		return s, errors.Join(runErr, err)
	}
	return s, nil
}

// Status is TryStatus, and fails the test if the daemon does not answer.
func (d *Daemon) Status() status.Status {
	d.guest.t.Helper()
	s, err := d.TryStatus()
	d.guest.must(err)
	return s
}

// Log returns what the daemon has logged so far.
func (d *Daemon) Log() string {
	d.guest.t.Helper()
	return d.Output()
}

// Stop sends SIGTERM, fails the test unless the daemon ends cleanly, and returns how long that took.
func (d *Daemon) Stop() time.Duration {
	d.guest.t.Helper()
	began := time.Now()
	d.Signal(syscall.SIGTERM)
	_, err := d.Wait(CommandTimeout)
	d.guest.must(err)
	return time.Since(began)
}

// Hold opens count real, idle connections to the daemon that listens on an underlay ADDR[:PORT], each as
// a node of its own, and returns when all are established. Ending the process closes them.
// The flags are those of cmd/holder. If the daemon has a --peer entry for this guest, it counts them all
// as that one node's; -probe would then look like a restart of that node.
func (g *Guest) Hold(underlay string, count int, flags ...string) *Process {
	g.t.Helper()
	holder := g.Install(Build(g.t, "./internal/testing/cmd/holder"))
	g.Run("modprobe rdma_ucm")
	p := g.In("").Start("%s -count %d %s %s", holder, count, strings.Join(flags, " "), underlay)
	p.AwaitOutput("holding", CommandTimeout+time.Duration(count)*200*time.Millisecond)
	return p
}
