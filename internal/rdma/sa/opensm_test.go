//go:build lab

package sa_test

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/testing/lab"
)

// topology is four hosts on a switch: two that take turns to manage the subnet, and two to ask about.
const topology = `
Switch 8 "switch"
[1] "first"[1]
[2] "second"[1]
[3] "client"[1]
[4] "peer"[1]

Hca 1 "first"
[1] "switch"[1]

Hca 1 "second"
[1] "switch"[2]

Hca 1 "client"
[1] "switch"[3]

Hca 1 "peer"
[1] "switch"[4]
`

const (
	broadcastGroup = "ff12:401b:ffff::ffff:ffff"
	heardGroup     = "ff12:401b:ffff::1"
	sentGroup      = "ff12:601b:ffff::2"
)

// TestAgainstOpenSM runs the client, through libibumad, against OpenSM on a simulated fabric.
func TestAgainstOpenSM(t *testing.T) {
	f := startFabric(t)
	stopManager := f.startManager("first")
	self, selfLID := f.address("client")
	peer, peerLID := f.address("peer")
	ask := f.startClient(self, selfLID)

	expect := func(command, want string) {
		t.Helper()
		if got := ask(command); !strings.Contains(got, want) {
			t.Fatalf("%s: got %q, want %q", command, got, want)
		}
	}
	expectState := func(group, want string) {
		t.Helper()
		lab.Eventually(t, 10*time.Second, func() error { return f.checkJoinState(group, self, want) })
	}
	exercise := func(manager string) {
		t.Helper()
		_, managerLID := f.address(manager)
		expect("reset "+managerLID, "done")
		expect("path "+peer, "lid="+peerLID+" mtu=2048 global=false")
		expect("path fe80::dead", "no such port")

		expectState(broadcastGroup, "")
		expect("join "+broadcastGroup, "lid=0xc000 mtu=2048 global=true qkey=0xb1b")
		expect("join "+heardGroup, "mtu=2048 global=true qkey=0xb1b")
		expect("send "+sentGroup, "mtu=2048 global=true qkey=0xb1b")
		expectState(broadcastGroup, "0x1")
		expectState(heardGroup, "0x1")
		expectState(sentGroup, "0x8")

		expect("join "+sentGroup, "qkey=0xb1b")
		expectState(sentGroup, "0x1")
		expect("leave "+sentGroup, "done")
		expectState(sentGroup, "")
	}

	exercise("first")
	stopManager()
	f.startManager("second")
	exercise("second")

	expect("close -", "done")
	expectState(heardGroup, "")
	expectState(broadcastGroup, "")
}

// fabric is a running ibsim. Its programs meet on abstract Unix sockets with a name of its own.
type fabric struct {
	t           *testing.T
	dir, socket string
}

func startFabric(t *testing.T) *fabric {
	f := &fabric{t: t, dir: t.TempDir(), socket: "ipoibd-" + rand.Text()[:8]}
	if err := os.WriteFile(filepath.Join(f.dir, "topology"), []byte(topology), 0o600); err != nil {
		t.Fatal(err)
	}
	f.start(f.place(lab.Tool(t, "ibsim", "--start", "--no-console", "topology")))
	lab.Eventually(t, 10*time.Second, func() error {
		sockets, err := os.ReadFile("/proc/net/unix")
		if err == nil && !bytes.Contains(sockets, []byte("@"+f.socket+":ctl")) {
			return errors.New("ibsim is not listening")
		}
		return err
	})
	return f
}

func (f *fabric) place(cmd *exec.Cmd) *exec.Cmd {
	// IBSIM_SERVER_NAME would send the simulator's traffic to another host.
	cmd.Env = slices.DeleteFunc(cmd.Env, func(v string) bool { return strings.HasPrefix(v, "IBSIM_") })
	cmd.Dir, cmd.Env = f.dir, append(cmd.Env, "IBSIM_SOCKNAME="+f.socket)
	return cmd
}

// on returns a command that finds itself on a host of the fabric.
func (f *fabric) on(host, tool string, args ...string) *exec.Cmd {
	cmd := f.place(lab.Tool(f.t, tool, args...))
	preload := filepath.Join(lab.ToolRoot(f.t), "usr/lib/x86_64-linux-gnu/umad2sim/libumad2sim.so")
	cmd.Env = append(cmd.Env, "LD_PRELOAD="+preload, "SIM_HOST="+host)
	return cmd
}

func (f *fabric) start(cmd *exec.Cmd) (kill func()) {
	var output bytes.Buffer
	if cmd.Stderr = &output; cmd.Stdout == nil {
		cmd.Stdout = &output
	}
	if err := cmd.Start(); err != nil {
		f.t.Fatal(err)
	}
	kill = func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	f.t.Cleanup(func() {
		if kill(); f.t.Failed() {
			f.t.Logf("%s:\n%s", cmd, &output)
		}
	})
	return kill
}

// startManager starts OpenSM and waits until it answers. It returns a way to stop it.
func (f *fabric) startManager(host string) (stop func()) {
	cmd := f.on(host, "opensm", "--config", os.DevNull, "--Pconfig", "no-partitions", "--log_file", "stdout")
	cmd.Env = append(cmd.Env, "OSM_TMP_DIR="+f.dir, "OSM_CACHE_DIR="+f.dir)
	kill := f.start(cmd)
	lab.Eventually(f.t, 30*time.Second, func() error {
		out, err := f.on("peer", "saquery", "-t", "500", "-g").CombinedOutput()
		if !bytes.Contains(out, []byte(broadcastGroup)) {
			return errors.Join(err, fmt.Errorf("no broadcast group: %s", out))
		}
		return nil
	})
	return kill
}

var addressLine = regexp.MustCompile(`GID (\S+) LID start (\S+)`)

func (f *fabric) address(host string) (gid, lid string) {
	out, err := f.on(host, "ibaddr").CombinedOutput()
	match := addressLine.FindStringSubmatch(string(out))
	if err != nil || match == nil {
		f.t.Fatalf("ibaddr: %v: %s", err, out)
	}
	return match[1], match[2]
}

var joinStateLine = regexp.MustCompile(`JoinState\.+(\S+)`)

// checkJoinState asks the SA, from another host, how a port belongs to a group. "" is not at all.
func (f *fabric) checkJoinState(group, port, want string) error {
	// OpenSM shows members only to those who give its key, which by default is 1.
	out, err := f.on("peer", "saquery", "--smkey", "1", "--mgid", group, "--gid", port, "MCMR").CombinedOutput()
	if err != nil {
		return fmt.Errorf("saquery: %w: %s", err, out)
	}
	got := ""
	if match := joinStateLine.FindSubmatch(out); match != nil {
		got = string(match[1])
	}
	if got != want {
		return fmt.Errorf("join state in %s is %q, want %q:\n%s", group, got, want, out)
	}
	return nil
}

// startClient runs this test binary as runClient on the fabric, and returns a way to command it.
func (f *fabric) startClient(gid, lid string) (ask func(command string) string) {
	self, err := os.Executable()
	if err != nil {
		f.t.Fatal(err)
	}
	cmd := f.on("client", "ibaddr")
	cmd.Path, cmd.Args, cmd.Env = self, []string{self, gid, lid}, append(cmd.Env, clientVariable+"=1")
	commands, err := cmd.StdinPipe()
	if err != nil {
		f.t.Fatal(err)
	}
	answers, err := cmd.StdoutPipe()
	if err != nil {
		f.t.Fatal(err)
	}
	f.start(cmd)
	lines := bufio.NewScanner(answers)
	return func(command string) string {
		if _, err := io.WriteString(commands, command+"\n"); err != nil || !lines.Scan() {
			f.t.Fatalf("the client has gone: %v", err)
		}
		f.t.Logf("%s: %s", command, lines.Text())
		return lines.Text()
	}
}
