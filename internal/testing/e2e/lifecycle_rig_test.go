//go:build lab

package e2e

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/lab"
)

const (
	afterPeerReturns   = 5 * time.Second
	afterFabricReturns = 10 * time.Second
	// settleTime is for waits that have no stated bound.
	settleTime = 30 * time.Second
)

// faultLab has one guest of each kernel, so that swapping their roles covers both.
type faultLab struct {
	*lab.Switch
	newer, older *lab.Guest
}

func newFaultLab(t *testing.T, modules ...string) faultLab {
	t.Helper()
	lab.DaemonBinary(t)
	lab.Build(t, "./internal/testing/cmd/holder")
	l := lab.Shared(t, lab.Options{Kernel: lab.Linux612, Modules: modules}, lab.Options{Kernel: lab.Linux61, Modules: modules})
	return faultLab{l.Switch, l.Guests[0], l.Guests[1]}
}

// run runs a subtest in which b has the given kernel and a the other.
func (l faultLab) run(t *testing.T, name string, kernel lab.Kernel, test func(t *testing.T, a, b *subject)) {
	t.Run(name+" on "+string(kernel), func(t *testing.T) {
		a, b := l.older, l.newer
		if kernel == lab.Linux61 {
			a, b = b, a
		}
		t.Cleanup(func() {
			l.SetFilter(nil)
			l.SetLoss(0)
			l.Heal(a)
			l.Heal(b)
		})
		test(t, newSubject(t, a), newSubject(t, b))
	})
}

// runEachMode gives b's receive mode to a subtest: both on both kernels in a soak, else the SRQ on
// the given kernel and rings on the other.
func (l faultLab) runEachMode(t *testing.T, name string, srqKernel lab.Kernel, test func(t *testing.T, a, b *subject, srq string)) {
	for _, kernel := range lab.Kernels {
		for _, mode := range []struct{ name, flag string }{{"SRQ", "--srq on"}, {"rings", "--srq off"}} {
			if lab.Soak() || (mode.name == "SRQ") == (kernel == srqKernel) {
				l.run(t, name+" with "+mode.name, kernel, func(t *testing.T, a, b *subject) { test(t, a, b, mode.flag) })
			}
		}
	}
}

// subject is a guest and the daemon that it runs.
type subject struct {
	*lab.Guest
	t      *testing.T
	ip     string // on the overlay
	daemon *lab.Daemon
}

func newSubject(t *testing.T, g *lab.Guest) *subject {
	return &subject{Guest: g.For(t), t: t, ip: fmt.Sprintf("198.51.100.%d", g.N)}
}

// meeting gives the flags by which a node finds another.
type meeting func(self, other *subject) string

func byPeerEntry(self, other *subject) string {
	return fmt.Sprintf("--listen %v --peer %s=%v", self.Addr(), other.ip, other.Addr())
}
func byDiscovery(_, _ *subject) string { return "" }
func byNativeCM(_, _ *subject) string  { return "--cm native" }

func (s *subject) launch(flags string) {
	s.t.Helper()
	s.daemon = s.LaunchDaemon("--address %s/24 %s", s.ip, flags)
}

// awaitOpen returns at the moment from which the daemon counts as being there.
func (s *subject) awaitOpen() {
	s.t.Helper()
	s.daemon.AwaitOutput("the RDMA port is open", settleTime)
}

func (m meeting) start(a *subject, aFlags string, b *subject, bFlags string) {
	a.t.Helper()
	a.launch(m(a, b) + " " + aFlags)
	b.launch(m(b, a) + " " + bFlags)
	a.awaitOpen()
	b.awaitOpen()
}

func (s *subject) load(to *subject) *lab.Traffic {
	return s.Flood(30000, 20*time.Millisecond, to.ip)
}

// freeze returns once every thread of the daemon has stopped.
func (s *subject) freeze() {
	s.t.Helper()
	s.daemon.Signal(syscall.SIGSTOP)
	s.In("").Run("while grep -h ^State /proc/%d/task/*/status | grep -qv stopped; do :; done", s.daemon.PID)
}

// awaitDown returns the latest time at which the daemon can have found other to be down.
func (s *subject) awaitDown(other *subject) time.Time {
	s.t.Helper()
	var age float64
	s.daemon.Await(settleTime, "showing its peer as down", func(st status.Status) bool {
		return slices.ContainsFunc(st.Peers, func(p status.Peer) bool {
			age = p.AgeSeconds
			return p.State == status.PeerDown && len(p.Prefixes) > 0 && p.Prefixes[0].Addr().String() == other.ip
		})
	})
	return time.Now().Add(-time.Duration(age * float64(time.Second)))
}

// watchInterface adds a route as a host would, and returns a check that it and the interface are untouched.
func (s *subject) watchInterface() (check func()) {
	s.t.Helper()
	const show = "cat /sys/class/net/ipoib0/ifindex; ip route show dev ipoib0 | sed 's/linkdown //'"
	s.Run("ip route replace 203.0.113.0/24 dev ipoib0")
	before := s.Run(show)
	return func() {
		s.t.Helper()
		if after := s.Run(show); after != before {
			s.t.Errorf("the interface's index and routes were\n%sand are\n%s", before, after)
		}
	}
}

func (s *subject) awaitCarrier(want string) {
	s.t.Helper()
	lab.Eventually(s.t, afterFabricReturns, func() error {
		if got := strings.TrimSpace(s.ReadFile("/sys/class/net/ipoib0/carrier")); got != want {
			return fmt.Errorf("the carrier is %s, want %s", got, want)
		}
		return nil
	})
}

// watchHoldings notes what a daemon with no connections holds, and returns a wait for the same.
func (s *subject) watchHoldings() (await func()) {
	s.t.Helper()
	before, resources := s.daemon.AwaitReady().Status(), s.Resources()
	return func() {
		s.t.Helper()
		what := fmt.Sprintf("back at %+v, %d descriptors and %d goroutines", before.Buffers, before.FileDescriptors, before.Goroutines)
		s.daemon.Await(settleTime, what, func(now status.Status) bool {
			return now.Connections == before.Connections && now.Buffers == before.Buffers &&
				now.FileDescriptors <= before.FileDescriptors && now.Goroutines <= before.Goroutines
		})
		s.AwaitResources(resources)
	}
}

// watchConnections returns a check that the daemon has closed no connection meanwhile.
func (s *subject) watchConnections() (check func()) {
	s.t.Helper()
	before := s.daemon.Status().Counters.Closes
	return func() {
		s.t.Helper()
		for cause, count := range s.daemon.Status().Counters.Closes {
			if count != before[cause] {
				s.t.Errorf("%v closed %d connections as %q", s.Guest, count-before[cause], cause)
			}
		}
	}
}

// isRTU reports whether a frame is the CM's ReadyToUse message.
func isRTU(f lab.Frame) bool {
	const gsiQPN, attributeAt, readyToUse = 1, 8 + 16, 0x14
	bth, ok := f.BTH()
	return ok && bth.Opcode == lab.SendDatagram && bth.DestQPN == gsiQPN && len(bth.Payload) >= attributeAt+2 &&
		binary.BigEndian.Uint16(bth.Payload[attributeAt:]) == readyToUse
}

// acknowledgement is what a receiving adapter says in the AETH.
type acknowledgement struct {
	notReady bool
	messages int // completed on this connection so far
}

func acknowledgementIn(f lab.Frame) (acknowledgement, bool) {
	bth, ok := f.BTH()
	if !ok || bth.Opcode != lab.Acknowledge || len(bth.Payload) < 4 {
		return acknowledgement{}, false
	}
	aeth := binary.BigEndian.Uint32(bth.Payload)
	return acknowledgement{notReady: aeth>>29 == 1, messages: int(aeth & 0xffffff)}, true
}

func atLeast(what string, got, want uint64) error {
	if got < want {
		return fmt.Errorf("%s: %d, want at least %d", what, got, want)
	}
	return nil
}
