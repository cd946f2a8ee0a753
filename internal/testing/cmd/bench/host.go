package main

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"syscall"
	"time"

	"ipoibd/internal/testing/lab"
)

// shell runs commands as root on one machine. A failure ends the benchmark, except in Try.
type shell interface {
	Run(format string, args ...any) string
	Try(format string, args ...any) (string, error)
	Install(hostPath string) string
	start(line string) (p process, pid int)
}

type process interface {
	Signal(syscall.Signal)
	Wait(timeout time.Duration) (string, error)
	AwaitOutput(text string, timeout time.Duration) string
}

// host is one end of the link.
type host struct {
	shell
	underlay  string // an address of its RDMA port
	linux     string // the address of its kernel IPoIB interface
	linuxLink string // the name of that interface

	// These turn the kernel's IPoIB on for its set-ups, and off for the others.
	linuxUp, linuxDown func()
	// freeCM unloads ib_cm, and returns how to undo that.
	freeCM func() (restore func())
}

type guestShell struct{ *lab.Guest }

func (g guestShell) start(line string) (process, int) {
	p := g.Start("%s", line)
	return guestProcess{p}, p.PID
}

type guestProcess struct{ *lab.Process }

// Wait keeps the processes of earlier samples out of the report of a later failure.
func (p guestProcess) Wait(timeout time.Duration) (string, error) {
	p.Mute()
	return p.Process.Wait(timeout)
}

func (b *bench) bootGuests() (machine string) {
	if b.needsDaemon() {
		lab.DaemonBinary(b.t)
	}
	if b.needs("crowd") {
		lab.Build(b.t, holderPackage)
	}
	lab.LinuxIPoIBModule(b.t)
	first, second := lab.CabledPair(b.t, lab.Options{CPUs: b.cpus, Modules: []string{"rdma_ucm"}})
	b.a, b.b = guestHost(first), guestHost(second)

	how := "QEMU's software emulation"
	if lab.UsesKVM() {
		how = "KVM"
	}
	return fmt.Sprintf("two %d-CPU guests with SoftRoCE, Linux %s, under %s on %d cores of %s",
		b.cpus, first.Kernel(), how, runtime.NumCPU(), cpuModel())
}

func guestHost(g *lab.Guest) host {
	h := host{shell: guestShell{g}, underlay: g.Addr().String(), linux: fmt.Sprintf("203.0.113.%d", g.N), linuxLink: "ib0"}
	node := g.StartLinuxIPoIB(lab.Connected, h.linux+"/24")
	node.Down() // or it would answer ARP for ipoibd's addresses
	h.linuxUp, h.linuxDown = node.Up, node.Down
	h.freeCM = func() func() {
		g.Run("rmmod ib_ipoib rdma_ucm rdma_cm ib_cm")
		return func() {
			g.Run("modprobe rdma_ucm")
			node.Load()
			node.Down()
		}
	}
	return h
}

func cpuModel() string {
	info, _ := os.ReadFile("/proc/cpuinfo") // the name is only a label
	if match := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); match != nil {
		return string(match[1])
	}
	return runtime.GOARCH
}
