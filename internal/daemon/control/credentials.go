package control

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// process is the other end of a socket, as the kernel vouches for it.
type process struct{ pid, uid int }

func peerOf(conn *net.UnixConn) (process, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return process{}, err
	}
	var cred *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) {
		cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if err = errors.Join(controlErr, err); err != nil {
		return process{}, fmt.Errorf("read the credentials of a socket: %w", err)
	}
	return process{pid: int(cred.Pid), uid: int(cred.Uid)}, nil
}

// trusted reports whether a client may believe that p is a daemon. Anyone can open a socket
// with a daemon's name, so another user's process must be ipoibd, holding CAP_NET_ADMIN
// that no user namespace of its own gave it.
func (p process) trusted() bool {
	if p.uid == 0 || p.uid == os.Geteuid() {
		return true
	}
	dir := "/proc/" + strconv.Itoa(p.pid)
	return sameFile(dir+"/ns/user", "/proc/self/ns/user") && runsIpoibd(dir) && p.administersNetwork()
}

// runsIpoibd stops a user from opening the socket and then executing some other program
// that has file capabilities.
func runsIpoibd(dir string) bool {
	program, err := os.Readlink(dir + "/exe")
	return err == nil && strings.HasPrefix(filepath.Base(program), "ipoibd") || sameFile(dir+"/exe", "/proc/self/exe")
}

func (p process) administersNetwork() bool {
	const effective = 1 // of the four user IDs
	proc, err := procfs.NewProc(p.pid)
	if err != nil {
		return false
	}
	status, err := proc.NewStatus()
	return err == nil && status.UIDs[effective] == uint64(p.uid) && status.CapEff&(1<<unix.CAP_NET_ADMIN) != 0
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
