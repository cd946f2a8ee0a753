//go:build lab

package sa_test

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/mad/umad"
	"ipoibd/internal/rdma/sa"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

// clientVariable turns the test binary into the client. That needs a process of its own,
// because the simulator stands in for the kernel by way of LD_PRELOAD.
const clientVariable = "IPOIBD_TEST_SA_CLIENT"

func TestMain(m *testing.M) {
	if os.Getenv(clientVariable) == "" {
		os.Exit(m.Run())
	}
	if err := runClient(parseGID(os.Args[1]), parseLID(os.Args[2])); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func parseGID(s string) verbs.GID { return netip.MustParseAddr(s).As16() }

func parseLID(s string) verbs.LID {
	lid, err := strconv.ParseUint(s, 0, 16)
	if err != nil {
		panic(err)
	}
	return verbs.LID(lid)
}

// runClient answers each line of standard input with one line.
func runClient(gid verbs.GID, lid verbs.LID) error {
	binding := hca.Binding{Port: 1, PKey: 0xffff, GID: verbs.GIDEntry{GID: gid}, Attr: verbs.PortAttr{InfiniBand: true, LID: lid}}
	port, err := umad.OpenSA("ibsim0", binding)
	if err != nil {
		return err
	}
	client := sa.New(sa.Config{Port: port, Binding: binding, Stats: new(stats.Set), Rand: rand.New(rand.NewPCG(1, 2))})
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		switch verb, arg, _ := strings.Cut(lines.Text(), " "); verb {
		case "reset":
			binding.Attr.SMLID = parseLID(arg)
			client.Reset(binding.Attr)
		case "path":
			client.FindPath(time.Now(), parseGID(arg))
		case "join", "send":
			client.Join(time.Now(), parseGID(arg), verb == "send")
		case "leave":
			client.Leave(time.Now(), parseGID(arg))
		case "close":
			if err := client.Close(); err != nil {
				return err
			}
		}
		fmt.Println(finish(client))
	}
	return port.Close()
}

// finish polls until the client has nothing left to do. The simulator's descriptor is not
// one that the kernel can wait on.
func finish(client *sa.Client) string {
	outcome := "done"
	for ; !client.Deadline().IsZero(); time.Sleep(time.Millisecond) {
		if e, ok := client.Poll(time.Now()); e.Err != nil {
			outcome = e.Err.Error()
		} else if v := e.Path.Vector; ok {
			outcome = fmt.Sprintf("lid=%#x mtu=%d global=%v qkey=%#x", v.DLID, e.Path.MTU.Bytes(), v.Global, e.QKey)
		}
	}
	return outcome
}
