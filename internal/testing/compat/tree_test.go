package compat

import (
	"encoding/json"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

const module = "ipoibd"

// tree is the top directory of a copy of the source: today's, or a release's.
type tree string

func today(t *testing.T) tree {
	t.Helper()
	root, err := filepath.Abs("../../..")
	ok(t, err)
	// go test reuses a result until a file that this process has looked at changes.
	ok(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, ".go") {
			_, err = os.Stat(path)
		}
		return err
	}))
	return tree(root)
}

// run runs a go command in the tree. With -trimpath, a release's temporary directory finds the build cache warm.
func (tr tree) run(t *testing.T, verb string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", append([]string{verb, "-trimpath", "-buildvcs=false"}, args...)...)
	cmd.Dir = string(tr)
	out, err := output(cmd)
	ok(t, err)
	return string(out)
}

// probe is the program in testdata/probe, linked with one tree's packages.
type probe string

func (tr tree) buildProbe(t *testing.T) probe {
	t.Helper()
	source, err := filepath.Abs("testdata/probe")
	ok(t, err)
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": {
		filepath.Join(string(tr), "cmd/probe/main.go"):     filepath.Join(source, "main.go"),
		filepath.Join(string(tr), "internal/cli/probe.go"): filepath.Join(source, "cli/root.go"),
	}})
	ok(t, err)
	dir := t.TempDir()
	ok(t, os.WriteFile(dir+"/overlay.json", overlay, 0o600))
	tr.run(t, "build", "-overlay", dir+"/overlay.json", "-ldflags=-s -w", "-o", dir+"/probe", "./cmd/probe")
	return probe(dir + "/probe")
}

// ask runs the probe in a network namespace of its own, since it starts a daemon.
func (p probe) ask(t *testing.T, args ...string) (string, error) {
	cmd := exec.CommandContext(t.Context(), string(p), args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	out, err := output(cmd)
	return string(out), err
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
