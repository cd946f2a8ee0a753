//go:build guest

package control

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

const (
	serviceUser = 901
	otherUser   = 902
)

// TestMain lets the tests run this binary again as a daemon or a client of another user.
func TestMain(m *testing.M) {
	role, iface, _ := strings.Cut(os.Getenv("CONTROL_TEST_ROLE"), " ")
	switch role {
	case "daemon":
		_, err := Listen(iface, "", fakeDaemon{})
		fmt.Println(err)
		_, _ = io.Copy(io.Discard, os.Stdin)
	case "client":
		_, err := pidOf(iface)
		fmt.Println(err)
	case "careless-client": // it skips the checks of Find, to meet those of the server
		for _, s := range sockets() {
			if s.iface == iface {
				s.owner, _ = s.probe()
				_, err := newClient(s).Status(context.Background())
				fmt.Println(err)
			}
		}
	default:
		os.Exit(m.Run())
	}
}

func pidOf(iface string) (int, error) {
	c, err := Find(Target{Interface: iface})
	if err != nil {
		return 0, err
	}
	s, err := c.Status(context.Background())
	return s.PID, err
}

func as(uid uint32, capabilities ...uintptr) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}, AmbientCaps: capabilities}
}

// start returns a child and the first line that it prints.
func start(t *testing.T, role, iface string, attr *syscall.SysProcAttr) (*exec.Cmd, string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe")
	cmd.Env, cmd.SysProcAttr = []string{"CONTROL_TEST_ROLE=" + role + " " + iface}, attr
	_, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	line, err := bufio.NewReader(out).ReadString('\n')
	if err != nil || role == "daemon" && line != "<nil>\n" {
		t.Fatalf("%s: %q, %v", role, line, err)
	}
	return cmd, line
}

func TestRootFindsEveryKindOfDaemon(t *testing.T) {
	for name, attr := range map[string]*syscall.SysProcAttr{
		"root":               nil,
		"with a capability":  as(serviceUser, unix.CAP_NET_ADMIN),
		"inside a namespace": {Cloneflags: unix.CLONE_NEWNET},
	} {
		iface := unusedName()
		daemon, _ := start(t, "daemon", iface, attr)
		if pid, err := pidOf(iface); pid != daemon.Process.Pid {
			t.Errorf("%s: pid %d, %v", name, pid, err)
		}
		_ = daemon.Process.Kill()
		_ = daemon.Wait()
		if _, err := pidOf(iface); !errors.Is(err, ErrNotRunning) {
			t.Errorf("%s, after kill -9: %v", name, err)
		}
	}
}

func TestClosedToOtherUsers(t *testing.T) {
	iface := unusedName()
	start(t, "daemon", iface, as(serviceUser, unix.CAP_NET_ADMIN))
	for _, test := range []struct {
		role string
		uid  uint32
		want string
	}{
		{"client", serviceUser, "<nil>"},
		{"client", otherUser, "belongs to user 901"},
		{"careless-client", otherUser, "did not answer"},
	} {
		if _, got := start(t, test.role, iface, as(test.uid)); !strings.Contains(got, test.want) {
			t.Errorf("%s of user %d: %s", test.role, test.uid, got)
		}
	}
}

func TestAnotherUserCannotBlockOrPose(t *testing.T) {
	iface := unusedName()
	start(t, "daemon", iface, as(otherUser))
	ownRoot := as(0)
	ownRoot.Cloneflags, ownRoot.GidMappingsEnableSetgroups = unix.CLONE_NEWUSER, true
	ownRoot.UidMappings = []syscall.SysProcIDMap{{HostID: otherUser, Size: 1}}
	ownRoot.GidMappings = ownRoot.UidMappings
	start(t, "daemon", iface, ownRoot)
	if pid, err := pidOf(iface); !errors.Is(err, ErrNotRunning) {
		t.Errorf("root believed pid %d, %v", pid, err)
	}

	daemon, _ := start(t, "daemon", iface, as(serviceUser, unix.CAP_NET_ADMIN))
	if pid, err := pidOf(iface); pid != daemon.Process.Pid {
		t.Errorf("root reached pid %d, %v", pid, err)
	}
}
