//go:build guest

package umad

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

const device = "rxe0"

func run(t *testing.T, line string) {
	t.Helper()
	if out, err := exec.Command("sh", "-c", line).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", line, err, out)
	}
}

// binding is the port's first GID, the link-local one, or its second, the IPv4 one.
func binding(t *testing.T, index uint8) hca.Binding {
	t.Helper()
	text, err := os.ReadFile("/sys/class/infiniband/" + device + "/ports/1/gids/" + string('0'+index))
	if err != nil {
		t.Fatal(err)
	}
	gid := verbs.GIDFromAddr(netip.MustParseAddr(strings.TrimSpace(string(text))))
	return hca.Binding{Port: 1, PKey: 0xffff, GID: verbs.GIDEntry{GID: gid, Index: index}}
}

func open(t *testing.T, b hca.Binding) *Port {
	t.Helper()
	p, err := OpenCM(device, b, &stats.Set{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := errors.Join(p.Close(), p.Close()); err != nil {
			t.Error(err)
		}
	})
	return p
}

func awaitReadable(t *testing.T, p *Port) {
	t.Helper()
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(p.FD()), Events: unix.POLLIN}}, 20_000)
		if n == 1 {
			return
		} else if !errors.Is(err, unix.EINTR) {
			t.Fatalf("the port did not become readable: %v", err)
		}
	}
}

// The MADs share a transaction ID, as those of one CM exchange do.
func TestMADsComeBackInOrderPastADeadHost(t *testing.T) {
	for index, nobody := range []string{"fe80::dead", "192.0.2.250"} {
		t.Run(nobody, func(t *testing.T) {
			b := binding(t, uint8(index))
			p := open(t, b)
			var got mad.Datagram
			if _, ok, err := p.Receive(&got); ok || err != nil {
				t.Fatalf("an idle port said %v, %v", ok, err)
			}
			d := mad.New(mad.Header{Class: mad.ClassCM, ClassVersion: mad.ClassVersion, Method: mad.MethodSend})
			for mark := range byte(50) {
				d[mad.Len-1] = mark
				for _, to := range []verbs.GID{verbs.GIDFromAddr(netip.MustParseAddr(nobody)), b.GID.GID} {
					if err := p.Send(mad.Address{Global: true, GID: to, HopLimit: 64}, d); err != nil {
						t.Fatal(err)
					}
				}
			}
			for mark := range byte(50) {
				awaitReadable(t, p)
				from, ok, err := p.Receive(&got)
				if !ok || err != nil || !from.Global || from.GID != b.GID.GID || got[mad.Len-1] != mark {
					t.Fatalf("MAD %d: %d from %+v, %v, %v", mark, got[mad.Len-1], from, ok, err)
				}
			}
		})
	}
}

func expectRefusal(t *testing.T, b hca.Binding, want ...string) {
	t.Helper()
	p, err := OpenCM(device, b, &stats.Set{})
	if err == nil {
		t.Fatalf("it opened, and closed with %v", p.Close())
	}
	t.Log(err)
	for _, text := range want {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("want %q in the error", text)
		}
	}
}

func TestRefusals(t *testing.T) {
	b := binding(t, 0)
	t.Run("second daemon", func(t *testing.T) {
		open(t, b)
		expectRefusal(t, b, "another ipoibd")
	})
	t.Run("no such port", func(t *testing.T) {
		expectRefusal(t, hca.Binding{Port: 2}, "port 2 has no umad device")
	})
	t.Run("ib_cm", func(t *testing.T) {
		run(t, "modprobe rdma_ucm")
		defer run(t, "rmmod rdma_ucm rdma_cm ib_cm")
		expectRefusal(t, b, "held by rdma_ucm, rdma_cm;", "--cm rdmacm", "rmmod rdma_ucm rdma_cm ib_cm")
	})
	t.Run("no ib_umad", func(t *testing.T) {
		run(t, "rmmod ib_umad")
		defer run(t, "modprobe ib_umad")
		expectRefusal(t, b, "modprobe ib_umad")
	})
	t.Run("no permission", func(t *testing.T) {
		runtime.LockOSThread() // the file-system user belongs to the thread
		defer runtime.UnlockOSThread()
		if err := unix.Setfsuid(65534); err != nil {
			t.Fatal(err)
		}
		if _, err := OpenCM(device, b, &stats.Set{}); !errors.Is(err, fs.ErrPermission) || !strings.Contains(err.Error(), "udev rule") {
			t.Errorf("got %v", err)
		}
		if err := unix.Setfsuid(0); err != nil {
			t.Fatal(err)
		}
	})
}

func TestRemovalEndsThePort(t *testing.T) {
	p := open(t, binding(t, 0))
	run(t, "rdma link delete "+device)
	defer run(t, "rdma link add "+device+" type rxe netdev eth0")
	awaitReadable(t, p)
	if _, _, err := p.Receive(new(mad.Datagram)); err == nil {
		t.Error("Receive did not fail")
	}
}
