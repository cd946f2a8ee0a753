package doctor

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"ipoibd/internal/config"
)

// tree maps paths to contents. In a change, "" removes all that starts with the path.
type tree map[string]string

const (
	rxe       = "sys/class/infiniband/rxe0/"
	forbidden = "forbidden" // the content of a node that may not be opened
	static    = "--address 198.51.100.1/24 --listen 192.0.2.1 --peer 198.51.100.2=192.0.2.2"
)

// routes renders /proc/net/route from "PREFIX DEVICE" pairs.
func routes(entries ...string) string {
	table := "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\tWindow\tIRTT\n"
	for _, entry := range entries {
		text, netdev, _ := strings.Cut(entry, " ")
		prefix := netip.MustParsePrefix(text)
		mask := binary.BigEndian.AppendUint32(nil, ^uint32(0)<<(32-prefix.Bits()))
		table += fmt.Sprintf("%s\t%08X\t00000000\t0001\t0\t0\t0\t%08X\t0\t0\t0\n",
			netdev, binary.NativeEndian.Uint32(prefix.Addr().AsSlice()), binary.NativeEndian.Uint32(mask))
	}
	return table
}

var healthy = tree{
	rxe + "node_type":                 "1: CA",
	rxe + "parent":                    "eth0",
	rxe + "ports/1/state":             "4: ACTIVE",
	rxe + "ports/1/link_layer":        "Ethernet",
	rxe + "ports/1/gids/0":            "0000:0000:0000:0000:0000:ffff:c000:0201",
	rxe + "ports/1/gids/1":            "0000:0000:0000:0000:0000:0000:0000:0000",
	rxe + "ports/1/gid_attrs/ndevs/0": "eth0",

	"sys/class/infiniband_verbs/uverbs0/ibdev": "rxe0",
	"sys/class/infiniband_mad/umad0/ibdev":     "rxe0",
	"sys/class/infiniband_mad/umad0/port":      "1",
	"sys/class/misc/rdma_cm/dev":               "10:121",
	"sys/class/net/eth0/mtu":                   "9000",

	"dev/net/tun": "c", "dev/infiniband/uverbs0": "c", "dev/infiniband/rdma_cm": "c", "dev/infiniband/umad0": "c",
	"etc/libibverbs.d/rxe.driver":                           "driver rxe",
	"usr/lib/x86_64-linux-gnu/libibverbs/librxe-rdmav34.so": "ELF",

	"proc/self/status":                           "CapEff:\t0000000000001000",
	"proc/self/limits":                           "Max locked memory         134217728  134217728  bytes",
	"proc/net/route":                             routes("0.0.0.0/0 eth1", "192.0.2.0/24 eth0"),
	"proc/net/stat/arp_cache":                    "entries  allocs\n00000002  00000009",
	"proc/sys/net/ipv4/neigh/default/gc_thresh3": "1024",
}

func examineTree(t *testing.T, flags string, change tree) []Finding {
	t.Helper()
	files := maps.Clone(healthy)
	for path, content := range change {
		if files[path] = content; content == "" {
			maps.DeleteFunc(files, func(other, _ string) bool { return strings.HasPrefix(other, path) })
		}
	}
	h := host{root: t.TempDir(), getenv: func(string) string { return "" }}
	h.canUse = func(path string) error {
		content, err := os.ReadFile(path)
		if string(content) == forbidden {
			return fs.ErrPermission
		}
		return err
	}
	for path, content := range files {
		if err := os.MkdirAll(filepath.Dir(h.path(path)), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(h.path(path), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	set := pflag.NewFlagSet("doctor", pflag.ContinueOnError)
	source := config.Bind(set)
	if err := set.Parse(strings.Fields(flags)); err != nil {
		t.Fatal(err)
	}
	c, err := source.Load()
	if err != nil {
		t.Fatal(err)
	}
	return examine(h, c)
}

func TestHealthyHost(t *testing.T) {
	for _, flags := range []string{"", static, "--cm native --device rxe0:1"} {
		findings := examineTree(t, flags, nil)
		if len(findings) != 10 {
			t.Errorf("%q: %d findings", flags, len(findings))
		}
		for _, f := range findings {
			if f.Severity != OK {
				t.Errorf("%q: %+v", flags, f)
			}
		}
	}
}

func TestEachFaultIsOneFindingWithAFix(t *testing.T) {
	const conf = "proc/sys/net/ipv4/conf/"
	infiniBand := tree{rxe + "ports/1/link_layer": "InfiniBand", rxe + "ports/1/gid_attrs": ""}
	for _, test := range []struct {
		flags     string
		change    tree
		want, fix string
	}{
		{"", tree{"sys/class/misc/rdma_cm": ""}, "fail modules: rdma_ucm", "modprobe rdma_ucm"},
		{"", tree{"sys/class/infiniband_verbs": ""}, "fail modules: ib_uverbs", "modprobe ib_uverbs"},
		{"--cm native", tree{"sys/class/infiniband_mad": ""}, "fail modules: ib_umad", "modprobe ib_umad"},
		{"--cm native", tree{"sys/module/ib_cm/holders/rdma_cm": "l", "sys/module/rdma_cm/holders/rdma_ucm": "l"},
			"fail modules: ib_cm", "modprobe -r rdma_ucm rdma_cm ib_cm"},
		{"", tree{rxe: ""}, "fail port: there is no RDMA device", "rdma link add"},
		{"--device rxe0:2", nil, "fail port: no RDMA port", "rxe0:1"},
		{"", tree{rxe + "node_type": "4: RNIC"}, "fail port: rxe0 is an iWARP", "--device"},
		{"", tree{rxe + "ports/1/state": "1: DOWN"}, "fail port: rxe0:1 is DOWN", "ip link set eth0 up"},
		{"--cm native", tree{rxe + "ports/1/link_layer": "InfiniBand", rxe + "ports/1/state": "2: INIT"}, "fail port: rxe0:1 is INIT", "opensm"},
		{"", infiniBand, "fail port: on InfiniBand", "--cm native"},
		{"--listen 192.0.2.9", nil, "fail port: the listening address 192.0.2.9", "--listen"},
		{"--gid fe80::9", nil, "fail port: fe80::9", "--gid"},
		{"", tree{"etc": ""}, "fail provider: libibverbs has no", "ibverbs-providers"},
		{"", tree{"etc/libibverbs.d/rxe.driver": "driver mlx5"}, "fail provider: rxe0 needs the provider rxe", "ibverbs-providers"},
		{"", tree{"usr": ""}, "fail provider: the library", "ibverbs-providers"},
		{"", tree{"dev/infiniband/uverbs0": ""}, "fail device nodes: /dev/infiniband/uverbs0 is missing", "PrivateDevices"},
		{"--cm native", tree{"dev/infiniband/umad0": forbidden}, "fail device nodes: /dev/infiniband/umad0 cannot", "udev rule"},
		{"", tree{"proc/self/status": "CapEff:\t0"}, "fail privileges: this user lacks CAP_NET_ADMIN", "root"},
		{"--netns blue", tree{"proc/self/status": "CapEff:\t201000"}, "fail privileges: the network namespace", "ip netns add blue"},
		{"--netns blue", tree{"run/netns/blue": "n"}, "fail privileges: --netns needs", "root"},
		{"--memory 256MiB", nil, "warn locked memory: this shell may lock 134217728 bytes", "ulimit -l 262144"},
		{"", tree{"sys/class/net/eth0/mtu": "1500"}, "warn mtu: eth0 has MTU 1500, so RDMA packets hold only 1024", "ip link set eth0 mtu"},
		{"", tree{"sys/class/net/ipoib0/mtu": "1500"}, "warn mtu: ipoib0 has MTU 1500", "reload"},
		{static, tree{"proc/net/route": routes("192.0.2.0/24 eth0", "192.0.2.2/32 ipoib0")},
			"fail routes: the route to the underlay address 192.0.2.2", "ip route del 192.0.2.2/32 dev ipoib0"},
		{static, tree{"proc/net/route": routes()}, "fail routes: there is no route", "add a route"},
		{"--address 192.0.2.130/25", nil, "fail routes: the overlay's 192.0.2.130/25 lies in 192.0.2.0/24", "--netns"},
		{"--peer 198.51.100.2=2001:db8::2", tree{"proc/net/ipv6_route": "20010db8000000000000000000000000 20 " +
			"00000000000000000000000000000000 00 00000000000000000000000000000000 00000400 00000001 00000000 00000001 ipoib0"},
			"fail routes: the route to the underlay address 2001:db8::2", "ip route del 2001:db8::/32"},
		{"", tree{conf + "all/rp_filter": "1"}, "warn rp_filter: strict", "default/rp_filter=2"},
		{"", tree{conf + "eth0/rp_filter": "1", rxe + "ports/2/state": "1: DOWN"}, "warn rp_filter: strict filtering on eth0", "eth0/rp_filter=2"},
		{"", tree{"proc/net/stat/arp_cache": "entries\n000003e8  00000009"}, "warn neighbours: the kernel's ipv4", "gc_thresh3=2048"},
	} {
		t.Run(test.want, func(t *testing.T) {
			var faults []string
			for _, f := range examineTree(t, test.flags, test.change) {
				if f.Severity != OK {
					faults = append(faults, fmt.Sprintf("%s %s: %s; fix: %s", f.Severity, f.Check, f.Text, f.Fix))
				}
			}
			if len(faults) != 1 || !strings.HasPrefix(faults[0], test.want) || !strings.Contains(faults[0], test.fix) {
				t.Errorf("%q", faults)
			}
		})
	}
}
