//go:build lab

package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/lab"
)

const (
	// afterSubnetReturns is counted from when the kernel's own IPoIB has its carrier again.
	afterSubnetReturns = 5 * time.Second
	// subnetDatagramMTU follows from OpenSM's default for a broadcast group.
	subnetDatagramMTU = 2044
)

var overlayBroadcast = netip.MustParseAddr("ff12:491b:ffff::ffff:ffff")

// subnet is three guests on the InfiniBand switch, with ib_cm loaded. The kernel would take the
// queue pair numbers of the first two for IP versions, and the third's port requires a GRH.
type subnet struct {
	*lab.Lab
	t       *testing.T
	a, b, c *member
	sm      *lab.OpenSM
	ib0     map[*member]*lab.LinuxIPoIB
}

func newSubnet(t *testing.T) *subnet {
	lab.DaemonBinary(t)
	cm := []string{"rdma_ucm"}
	l := lab.InfiniBand(t, lab.Options{Modules: cm, FirstQPN: 0x400000}, lab.Options{Modules: cm, FirstQPN: 0x600000},
		lab.Options{Modules: cm, RequireGRH: true})
	return &subnet{
		Lab: l, t: t, ib0: map[*member]*lab.LinuxIPoIB{},
		a: newMember(t, l.Guests[0]), b: newMember(t, l.Guests[1]), c: newMember(t, l.Guests[2]),
	}
}

func (s *subnet) members() []*member { return []*member{s.a, s.b, s.c} }

// step is a subtest but for one thing: the daemons that it starts outlive it.
func (s *subnet) step(name string, run func()) {
	began := time.Now()
	run()
	s.t.Logf("%s (%.1fs)", name, time.Since(began).Seconds())
}

func (m *member) ib0Address() string { return fmt.Sprint("203.0.113.", m.N) }

// runUnprivileged starts the daemon as a user who has only CAP_NET_ADMIN.
func (m *member) runUnprivileged(flags string) {
	m.t.Helper()
	m.daemon = m.LaunchUnprivilegedDaemon("--address %s/24 --address %s/64 %s", m.ip, m.ip6, flags)
}

// quickStart returns the one command of the quick start's section on InfiniBand.
func quickStart(t *testing.T) string {
	page, err := os.ReadFile(filepath.Join(lab.Root(t), "docs/quick-start.md"))
	if err != nil {
		t.Fatal(err)
	}
	_, section, _ := strings.Cut(string(page), "\n## InfiniBand\n")
	section, _, _ = strings.Cut(section, "\n## ")
	commands := regexp.MustCompile(`(?m)^    (.*)$`).FindAllStringSubmatch(section, -1)
	if len(commands) != 1 {
		t.Fatalf("the section has %d commands, want one:\n%s", len(commands), section)
	}
	return commands[0][1]
}

// names checks that status, the log and doctor all give a remedy.
func (m *member) names(flags, remedy string) {
	m.t.Helper()
	m.daemon.Await(settleTime, "naming "+remedy, func(s status.Status) bool {
		return !s.Healthy && strings.Contains(strings.Join(s.Problems, "\n"), remedy)
	})
	m.daemon.AwaitOutput(remedy, settleTime)
	m.expect(1, fmt.Sprintf("%sipoibd doctor --address %s/24 %s", lab.AsNetAdmin, m.ip, flags), remedy)
}

// allBack waits for the kernel's own IPoIB, and then wants traffic between every two nodes.
func (s *subnet) allBack(after string) {
	s.t.Helper()
	for _, m := range s.members() {
		m.AwaitActive()
		s.ib0[m].AwaitCarrier()
	}
	var took time.Duration
	for _, way := range [][2]*member{{s.a, s.b}, {s.b, s.c}, {s.c, s.a}} {
		took += way[0].Reach(way[1].ip, afterSubnetReturns-took)
	}
	s.t.Logf("traffic was back %v after %s", took.Round(time.Millisecond), after)
	s.awaitMembers(overlayBroadcast, s.members()...)
	for _, m := range s.members() {
		m.daemon.AwaitReady()
	}
}

// awaitMembers waits until the manager lists exactly these ports in a group.
func (s *subnet) awaitMembers(group netip.Addr, members ...*member) {
	s.t.Helper()
	lab.Eventually(s.t, settleTime, func() error {
		records := s.sm.Memberships().In(group)
		for _, m := range s.members() {
			if listed := len(records.Of(m.Guest)) > 0; listed != slices.Contains(members, m) {
				return fmt.Errorf("%v is in %v: %t", m.Guest, group, listed)
			}
		}
		return nil
	})
}

// ib0Works has the kernel's own IPoIB find its neighbour afresh, which needs its broadcast group.
func (s *subnet) ib0Works() {
	s.t.Helper()
	s.awaitMembers(lab.BroadcastGroup(0xffff), s.members()...)
	s.c.Run("ip neigh flush dev ib0")
	s.b.Run("ip neigh flush dev ib0")
	s.c.Reach(s.b.ib0Address(), settleTime)
}
