//go:build lab

package e2e

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/lab"
)

// Prefixes for a command line. The second keeps one capability.
const (
	asNobody   = "setpriv --reuid 65534 --regid 65534 --clear-groups "
	asNetAdmin = asNobody + "--bounding-set -all,+net_admin --inh-caps +net_admin --ambient-caps +net_admin "
)

func (s *subject) ipv6() string { return fmt.Sprintf("2001:db8:a::%d", s.N) }

func byDualStackEntries(self, other *subject) string {
	return fmt.Sprintf("%s --address %s/64 --peer %s=%v", byPeerEntry(self, other), self.ipv6(), other.ipv6(), other.Addr())
}

// expect runs a command that must end with code and print each of wants, and returns its output.
func (s *subject) expect(code int, command string, wants ...string) string {
	s.t.Helper()
	out, err := s.Try("%s", command)
	got := 0
	if exit, ok := errors.AsType[*lab.ExitError](err); ok {
		got = exit.Code
	} else if err != nil {
		s.t.Fatal(err)
	}
	if got != code || slices.ContainsFunc(wants, func(want string) bool { return !strings.Contains(out, want) }) {
		s.t.Errorf("%v: `%s` ended with %d, want %d and %q:\n%s", s.Guest, command, got, code, wants, out)
	}
	return out
}

// change runs a command now, and another that undoes it when the subtest ends.
func (s *subject) change(do, undo string) {
	s.t.Helper()
	s.Run("%s", do)
	s.t.Cleanup(func() { s.Run("%s", undo) })
}

// peerAt returns what status says of the peer behind an overlay address.
func (s *subject) peerAt(overlay string) status.Peer {
	s.t.Helper()
	peers := s.daemon.Status().Peers
	for _, p := range peers {
		for _, prefix := range p.Prefixes {
			if prefix.Addr().String() == overlay {
				return p
			}
		}
	}
	s.t.Fatalf("%v: no peer has %s: %+v", s.Guest, overlay, peers)
	return status.Peer{}
}

// numberAfter returns the number that follows a name at the start of a line.
func numberAfter(t *testing.T, text, name string) float64 {
	t.Helper()
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == name {
			if n, err := strconv.ParseFloat(words[1], 64); err == nil {
				return n
			}
		}
	}
	t.Fatalf("no number for %s in:\n%s", name, text)
	return 0
}

// kernelCount reads one of the counters of the guest's IP stack.
func (s *subject) kernelCount(name string) int {
	s.t.Helper()
	return int(numberAfter(s.t, s.Run("nstat -asz %s", name), name))
}

// cpuTime returns the processor time that the daemon has used.
func (s *subject) cpuTime() (used time.Duration) {
	s.t.Helper()
	const userTimeField, tick = 13, 10 * time.Millisecond
	fields := strings.Fields(s.ReadFile(fmt.Sprintf("/proc/%d/stat", s.daemon.PID)))
	for _, field := range fields[userTimeField : userTimeField+2] {
		ticks, err := strconv.Atoi(field)
		if err != nil {
			s.t.Fatal(err)
		}
		used += time.Duration(ticks) * tick
	}
	return used
}

// awaitRest waits for a second in which the daemon does next to nothing.
func (s *subject) awaitRest() {
	s.t.Helper()
	lab.Eventually(s.t, settleTime, func() error {
		before := s.cpuTime()
		time.Sleep(time.Second)
		if used := s.cpuTime() - before; used > 100*time.Millisecond {
			return fmt.Errorf("%v: the daemon used %v of a second", s.Guest, used)
		}
		return nil
	})
}

// footprint describes all that a daemon could leave behind, or a diagnosis change.
func (s *subject) footprint() string {
	s.t.Helper()
	return s.Run("echo 'address\nroute show table all' | ip -br -batch -; rdma resource; grep -o '@ipoibd.*' /proc/net/unix | sort -u")
}
