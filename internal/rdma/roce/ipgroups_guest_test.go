//go:build guest

package roce

import (
	"net"
	"os"
	"strings"
	"testing"

	"ipoibd/verbs"
)

func TestIPGroupsOutgrowOneSocket(t *testing.T) {
	const count = 1000
	if err := os.WriteFile("/proc/sys/net/core/optmem_max", []byte("20480"), 0); err != nil { // the default before Linux 6.9
		t.Fatal(err)
	}
	link, err := net.InterfaceByName("eth0")
	if err != nil {
		t.Fatal(err)
	}
	groups, err := OpenIPGroups(link.Index)
	if err != nil {
		t.Fatal(err)
	}
	expect := func(err error, want int) {
		t.Helper()
		table, readErr := os.ReadFile("/proc/net/igmp6")
		if got := strings.Count(string(table), " ff12401b"); err != nil || readErr != nil || got != want {
			t.Fatalf("the kernel has %d groups, want %d: %v, %v", got, want, err, readErr)
		}
	}
	group := func(i int) verbs.GID { return verbs.GID{0xff, 0x12, 0x40, 0x1b, 14: byte(i >> 8), byte(i)} }

	for i := range count {
		if err := groups.Join(group(i)); err != nil {
			t.Fatal(err)
		}
	}
	if len(groups.sockets) < 2 {
		t.Error("one socket was enough, so the limit was not reached")
	}
	expect(groups.Join(group(0)), count)
	expect(groups.Leave(group(0)), count-1)
	expect(groups.Leave(group(count-1)), count-2)
	expect(groups.Leave(group(count-1)), count-2)
	expect(groups.Close(), 0)
	expect(groups.Close(), 0)
}
