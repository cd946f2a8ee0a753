package kernelcm

import (
	"fmt"
	"net/netip"
	"testing"

	"ipoibd/internal/config"
	"ipoibd/internal/rdma/hca"
	"ipoibd/verbs"
)

func TestAddressing(t *testing.T) {
	binding := hca.Binding{GID: verbs.GIDEntry{GID: verbs.GIDFromAddr(netip.MustParseAddr("fe80::1")), Ifindex: 3}}
	for _, test := range []struct {
		listen    string
		discovery config.Switch
		target    string
		want      string // listeners, source, destination
	}{
		{"", config.On, "fe80::2", "[[::]:4755] fe80::1%3 [fe80::2%3]:9"},
		{"", config.Off, "192.0.2.2", "[[::]:4755] invalid IP 192.0.2.2:9"},
		{"192.0.2.1", config.Off, "::ffff:192.0.2.2", "[192.0.2.1:4755] 192.0.2.1 192.0.2.2:9"},
		{"192.0.2.1", config.Off, "2001:db8::2", "[192.0.2.1:4755] invalid IP [2001:db8::2]:9"},
		{"192.0.2.1", config.On, "fe80::2", "[192.0.2.1:4755 [fe80::1%3]:4755] fe80::1%3 [fe80::2%3]:9"},
		{"2001:db8::1", config.Off, "fe80::2", "[[2001:db8::1]:4755] fe80::1%3 [fe80::2%3]:9"},
		{"fe80::1%eth0", config.On, "fe80::2", "[[fe80::1%3]:4755] fe80::1%3 [fe80::2%3]:9"},
		{"0.0.0.0", config.On, "192.0.2.2", "[0.0.0.0:4755 [fe80::1%3]:4755] invalid IP 192.0.2.2:9"},
	} {
		cfg := config.Default()
		listen, _ := netip.ParseAddr(test.listen)
		cfg.Listen, cfg.Discovery = netip.AddrPortFrom(listen, config.DefaultPort), test.discovery
		a := newAddressing(cfg, binding)
		from, to := a.route(netip.AddrPortFrom(netip.MustParseAddr(test.target), 9))
		if got := fmt.Sprint(a.listeners(), from, to); got != test.want {
			t.Errorf("listen %q, target %s: got %s, want %s", test.listen, test.target, got, test.want)
		}
	}
}
