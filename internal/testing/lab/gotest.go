package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

const guestTestTimeout = 10 * time.Minute

// GuestPackage is a package with tests that run inside a guest: those in files with the build tag "guest".
type GuestPackage struct {
	Path  string // such as "./verbs"
	Tests []string
}

// Build compiles the package's tests, once for this process, and returns the binary.
func (p GuestPackage) Build(t TB) string {
	t.Helper()
	name := strings.ReplaceAll(filepath.Clean(p.Path), "/", "-") + ".test"
	return build(t, name, nil, "test", "-c", "-vet=off", "-tags=guest", p.Path)
}

var testFunction = regexp.MustCompile(`(?m)^func (Test\w*)\(\w+ \*testing\.T\)`)

// GuestPackages finds the packages that match the patterns and have guest tests.
func GuestPackages(t TB, patterns ...string) []GuestPackage {
	t.Helper()
	ordinary := map[string]bool{}
	for _, file := range testFiles(t, "", patterns) {
		ordinary[file] = true
	}
	var packages []GuestPackage
	for _, file := range testFiles(t, "guest", patterns) {
		if ordinary[file] {
			continue
		}
		dir, err := filepath.Rel(Root(t), filepath.Dir(file))
		check(t, err)
		source, err := os.ReadFile(file)
		check(t, err)
		for _, match := range testFunction.FindAllSubmatch(source, -1) {
			if len(packages) == 0 || packages[len(packages)-1].Path != "./"+dir {
				packages = append(packages, GuestPackage{Path: "./" + dir})
			}
			last := &packages[len(packages)-1]
			last.Tests = append(last.Tests, string(match[1]))
		}
	}
	return packages
}

func testFiles(t TB, tag string, patterns []string) []string {
	t.Helper()
	const format = `{{range .TestGoFiles}}{{$.Dir}}/{{println .}}{{end}}{{range .XTestGoFiles}}{{$.Dir}}/{{println .}}{{end}}`
	cmd := exec.Command("go", append([]string{"list", "-e", "-tags=" + tag, "-f", format}, patterns...)...)
	cmd.Dir = Root(t)
	out, err := cmd.Output()
	check(t, err)
	return strings.FieldsFunc(string(out), func(r rune) bool { return r == '\n' })
}

// RunTests runs a package's guest tests here, in the package's directory, and returns how many passed.
// A pattern, as for `go test -run`, replaces the choice of tests. A skipped test counts as a failure.
func (g *Guest) RunTests(p GuestPackage, pattern string) (passed int) {
	g.t.Helper()
	if pattern == "" {
		pattern = "^(" + strings.Join(p.Tests, "|") + ")$"
	}
	dir, err := filepath.EvalSymlinks(filepath.Join(Root(g.t), p.Path))
	g.must(err)
	soak := "0"
	if Soak() {
		soak = "1"
	}
	out, err := g.TryFor(guestTestTimeout+CommandTimeout, "cd %s && IPOIBD_SOAK=%s %s -test.v -test.timeout=%v -test.run=%s",
		Quote("/host"+dir), soak, g.Install(p.Build(g.t)), guestTestTimeout, Quote(pattern))
	// The mark keeps these lines from being read as the outer test's.
	g.t.Logf("%s in %v:\n| %s", p.Path, g, strings.ReplaceAll(strings.TrimSpace(out), "\n", "\n| "))
	if err != nil {
		first, _, _ := strings.Cut(err.Error(), "\n")
		g.t.Errorf("%s failed: %s", p.Path, first)
	}
	if strings.Contains(out, "--- SKIP") {
		g.t.Errorf("%s skipped a test", p.Path)
	}
	return strings.Count(out, "--- PASS")
}
