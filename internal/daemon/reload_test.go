package daemon

import (
	"errors"
	"log/slog"
	"os"
	"strings"
	"syscall"
	"testing"

	"ipoibd/internal/config"
	"ipoibd/internal/report/stats"
)

func interfaceText(t *testing.T) string {
	t.Helper()
	_, link, _ := strings.Cut(ip(t, "link show ipoib0"), "mtu")
	mtu, _, _ := strings.Cut(link, "qdisc")
	return mtu + "\n" + ip(t, "route show table local dev ipoib0", "route show dev ipoib0")
}

func TestReloadEqualsAFreshStart(t *testing.T) {
	near, _ := startPair(t)
	awaitTraffic(t)
	near.file.MTU, near.file.LogLevel, near.file.MetricsPerPeer = 9000, slog.LevelWarn, true
	near.file.Addresses = prefixes("198.51.100.1/25")
	near.file.Peers = []config.Peer{peer(2, "198.51.100.2/32"), peer(3, "198.51.100.200/32", "203.0.113.128/25")}
	must(t, near.Reload(t.Context()))
	awaitTraffic(t)
	s, reloaded := near.status(), interfaceText(t)
	if !s.Healthy || len(s.Peers) != 2 || !near.PerPeer() || near.level.Level() != slog.LevelWarn ||
		near.stats.Closes[stats.CloseRemoved].Load() != 0 || near.Reloads().Succeeded != 1 {
		t.Errorf("after %+v the status is %+v", near.Reloads(), s)
	}
	near.stop()
	near.start()
	if fresh := interfaceText(t); fresh != reloaded {
		t.Errorf("a reload gave\n%s and a start\n%s", reloaded, fresh)
	}
}

func TestFailedReloadChangesNothing(t *testing.T) {
	r := newRig(t, newFabric(t), 1).start()
	ip(t, "route add blackhole 203.0.113.128/25")
	defer ip(t, "route delete blackhole 203.0.113.128/25")
	good, before := r.file, interfaceText(t)
	for i, bad := range []struct {
		words   string
		invalid bool
		spoil   func()
	}{
		{"unknown key", true, func() { r.broken = config.Invalidf("unknown key") }},
		{"change workers", true, func() { r.file.Workers++ }},
		{"already has another", false, func() { r.file.Peers = []config.Peer{peer(3, "203.0.113.128/25")} }},
	} {
		r.file, r.broken = good, nil
		r.file.MTU, r.file.Addresses, r.file.LogLevel = 9000, prefixes("198.51.100.9/24"), slog.LevelError
		bad.spoil()
		err := r.Reload(t.Context())
		if err == nil || !strings.Contains(err.Error(), bad.words) || errors.Is(err, config.ErrInvalid) != bad.invalid {
			t.Errorf("got error %v, want %q", err, bad.words)
		}
		s, history := r.status(), r.Reloads()
		if after := interfaceText(t); after != before || !s.Healthy || !strings.HasPrefix(s.Peers[0].Name, "192.0.2.2") ||
			r.level.Level() != slog.LevelInfo || history.Failed != uint64(i+1) || !history.LastFailed {
			t.Errorf("after %q: %+v, %+v, and the interface has\n%s", bad.words, history, s, after)
		}
	}
}

func TestHangupReloads(t *testing.T) {
	r := newRig(t, newFabric(t), 1).start()
	must(t, syscall.Kill(os.Getpid(), syscall.SIGHUP))
	eventually(t, "it has reloaded", func() bool { return r.Reloads().Succeeded == 1 })
}
