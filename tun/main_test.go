package tun

import (
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"ipoibd/internal/testing/hosttest"
)

const testName = "test0"

func TestMain(m *testing.M) { os.Exit(hosttest.Main(m)) }

var ip = hosttest.IP

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Fatalf("got error %v, want one with %q", err, word)
		}
	}
}

func prefixes(texts ...string) (parsed []netip.Prefix) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParsePrefix(text))
	}
	return parsed
}

func usual() Settings {
	return Settings{
		MTU:       65520,
		Addresses: prefixes("198.51.100.1/24", "2001:db8::1/64"),
		Routes:    prefixes("203.0.113.0/25", "2001:db8:1::/48"),
	}
}

func open(t *testing.T, config Config) *Device {
	t.Helper()
	d, err := Open(config)
	must(t, err)
	t.Cleanup(func() { must(t, d.Close()) })
	return d
}

// running opens the test interface with a carrier and the usual settings.
func running(t *testing.T, queues int, offload bool) *Device {
	t.Helper()
	d := open(t, Config{Name: testName, Queues: queues, Offload: offload})
	must(t, d.SetCarrier(true))
	must(t, d.Apply(usual()))
	return d
}

func observe(t *testing.T, d *Device) Observation {
	t.Helper()
	o, err := d.Observe()
	must(t, err)
	return o
}

// otherInterface adds other0, on 192.0.2.0/24.
func otherInterface(t *testing.T) {
	t.Helper()
	other := open(t, Config{Name: "other0", Queues: 1})
	must(t, other.SetCarrier(true))
	must(t, other.Apply(Settings{MTU: 1500, Addresses: prefixes("192.0.2.1/24")}))
}

func setIPv6(t *testing.T, setting, value string) {
	t.Helper()
	must(t, os.WriteFile("/proc/sys/net/ipv6/conf/"+testName+"/"+setting, []byte(value), 0o600))
}

func exists(name string) bool {
	_, err := net.InterfaceByName(name)
	return err == nil
}
