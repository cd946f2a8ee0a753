// Package compat holds the tree to what earlier releases promised: the exported Go names, the command line,
// configuration files, the status JSON, the metrics and the HTTP routes.
//
// Its tests describe the tree in a few text files, and compare those with the same description of each
// release, recorded in testdata. They need no git history. `make record-release` writes the records,
// and `make test-release` checks them against the history.
package compat

import (
	"bytes"
	"fmt"
	"os/exec"
	"testing"
)

// Release is a commit whose promises every later one keeps.
type Release string

// Releases lists them, oldest first. To add one, name it here, put configuration files that set its
// every key in testdata/COMMIT, and run `make record-release`.
var Releases = []Release{"55253b3"}

// Extract copies the release's source out of the history of the clone at root, and returns its directory.
func (r Release) Extract(t testing.TB, root string) string {
	t.Helper()
	archive, err := output(exec.CommandContext(t.Context(), "git", "-C", root, "archive", string(r)))
	if err != nil {
		t.Fatalf("release %s is not in git's history here. This test needs a full clone, "+
			"not a source archive or a shallow one (`git fetch --unshallow`): %v", r, err)
	}
	dir := t.TempDir()
	tar := exec.CommandContext(t.Context(), "tar", "-x", "-C", dir)
	tar.Stdin = bytes.NewReader(archive)
	if _, err := output(tar); err != nil {
		t.Fatal(err)
	}
	return dir
}

// output is cmd.Output, with the standard error in the error.
func output(cmd *exec.Cmd) ([]byte, error) {
	var problems bytes.Buffer
	cmd.Stderr = &problems
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", cmd, err, &problems)
	}
	return out, nil
}
