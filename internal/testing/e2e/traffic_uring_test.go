//go:build lab

package e2e

import (
	"regexp"
	"strconv"
	"strings"
	"testing"

	"ipoibd/internal/testing/lab"
)

var ringRequests = regexp.MustCompile(`(?m)^SqTail:\s*(\d+)`)

// throughURing counts, as the kernel does, the requests on the daemon's io_uring instances.
func throughURing(s *subject) (requests int) {
	for _, match := range ringRequests.FindAllStringSubmatch(s.Run("cat /proc/%d/fdinfo/* || true", s.daemon.PID), -1) {
		n, _ := strconv.Atoi(match[1])
		requests += n
	}
	return requests
}

func TestIOURing(t *testing.T) {
	lab.DaemonBinary(t)
	modules := []string{"rdma_ucm"}
	l := lab.New(t, lab.Options{Modules: modules}, lab.Options{Kernel: lab.Linux61, Modules: modules})

	for _, mode := range []string{"on", "off"} {
		t.Run(mode, func(t *testing.T) {
			a, b := newSubject(t, l.Guests[0]), newSubject(t, l.Guests[1])
			meeting(byPeerEntry).start(a, "--io-uring "+mode, b, "")
			const size, fullPackets = 8 << 20, 8 << 20 >> 16
			for from, to := range map[*subject]*subject{a: b, b: a} {
				before := throughURing(a)
				from.Transfer(to.Guest, to.ip, size)
				if n := throughURing(a) - before; mode == "on" && n < fullPackets/2 || mode == "off" && n != 0 {
					t.Errorf("from %v: %d requests for %d packets", from.Guest, n, fullPackets)
				}
			}
			if log := b.daemon.Log(); !strings.Contains(log, "io_uring=false") {
				t.Errorf("Linux 6.1 cannot do it, and the log has:\n%s", log)
			}
			a.daemon.Stop()
			b.daemon.Stop()
		})
	}
	t.Run("unavailable", func(t *testing.T) {
		disabled, old := newSubject(t, l.Guests[0]), newSubject(t, l.Guests[1])
		disabled.WriteFile("/proc/sys/kernel/io_uring_disabled", "2")
		for s, remedy := range map[*subject]string{disabled: "kernel.io_uring_disabled", old: "Linux 6.4"} {
			s.expect(1, s.InstallDaemon()+" --io-uring on", remedy, "--io-uring auto")
			s.expect(1, "ip link show ipoib0", "does not exist")
		}
		meeting(byPeerEntry).start(disabled, "", old, "")
		disabled.Transfer(old.Guest, old.ip, 1<<20)
	})
}
