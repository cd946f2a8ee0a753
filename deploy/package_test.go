//go:build lab

package deploy_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"ipoibd/internal/testing/lab"
)

// run runs a command on the host and returns its output.
func run(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return string(out)
}

func runMake(t *testing.T, args ...string) {
	t.Helper()
	run(t, exec.CommandContext(t.Context(), "make", append([]string{"-C", lab.Root(t)}, args...)...))
}

// buildPackage returns the path of a new deb.
func buildPackage(t *testing.T, version string) string {
	t.Helper()
	dist := t.TempDir()
	runMake(t, "package", "DIST="+dist, "PACKAGE_VERSION="+version)
	return filepath.Join(dist, "ipoibd_"+version+"_amd64.deb")
}

func wantText(t *testing.T, got string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(got, want) {
			t.Errorf("%q is missing from:\n%s", want, got)
		}
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestPackageContents(t *testing.T) {
	deb := buildPackage(t, "1.0.0")
	contents := run(t, exec.CommandContext(t.Context(), "dpkg-deb", "--contents", deb))
	wantText(t, contents,
		"/usr/bin/ipoibd\n",
		"/usr/lib/systemd/system/ipoibd@.service",
		"/usr/lib/sysusers.d/ipoibd.conf",
		"/usr/lib/systemd/network/50-ipoibd.network",
		"/usr/lib/NetworkManager/conf.d/50-ipoibd.conf",
		"/usr/share/ipoibd/example.toml",
		"/usr/share/ipoibd/monitoring/alerts.yml",
		"/usr/share/man/man8/ipoibd.8.gz",
		"/usr/share/bash-completion/completions/ipoibd",
		"/usr/share/zsh/vendor-completions/_ipoibd",
		"/usr/share/fish/vendor_completions.d/ipoibd.fish",
	)
	for line := range strings.Lines(contents) {
		if !strings.HasPrefix(line, "-rw-r--r-- root/root") && !strings.HasPrefix(line[1:], "rwxr-xr-x root/root") {
			t.Errorf("wrong mode or owner: %s", line)
		}
		if strings.Contains(line, "modprobe.d") || strings.Contains(line, "rules.d") {
			t.Errorf("active without being asked for: %s", line)
		}
	}
	// The guest installs with an empty package database, so the dependencies are checked here.
	run(t, exec.CommandContext(t.Context(), "apt-get", "install", "--simulate", "--allow-downgrades", deb))
}

func TestMakeInstall(t *testing.T) {
	stage := t.TempDir()
	runMake(t, "install", "DESTDIR="+stage, "PREFIX=/opt/ipoibd")
	prefix := stage + "/opt/ipoibd"
	wantText(t, read(t, prefix+"/lib/systemd/system/ipoibd@.service"), "ExecStart=/opt/ipoibd/bin/ipoibd ", "ExecReload=/opt/ipoibd/bin/ipoibd ")
	run(t, exec.CommandContext(t.Context(), prefix+"/bin/ipoibd", "check", "--config", prefix+"/share/ipoibd/example.toml"))
}
