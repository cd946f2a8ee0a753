// Package transcript runs the scripted tests in a package's testdata/*.txt. A line is a
// command, a comment that starts with #, or, if indented, what the command above it causes.
package transcript

import (
	"bytes"
	"flag"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the indented lines of testdata/*.txt")

// Run calls begin for each transcript, gives the words of each command to the function that
// it returns, and fails unless the indented lines are what was written to out.
func Run(t *testing.T, begin func(t *testing.T, out io.Writer) (command func(words []string))) {
	files, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(files) == 0 {
		t.Fatalf("no transcripts: %v", err)
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			want, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			var got bytes.Buffer
			command := begin(t, &got)
			for line := range strings.Lines(string(want)) {
				if strings.HasPrefix(line, " ") {
					continue
				}
				got.WriteString(line)
				if words := strings.Fields(line); len(words) > 0 && words[0] != "#" {
					command(words)
				}
			}
			if *update {
				if err := os.WriteFile(file, got.Bytes(), 0o600); err != nil {
					t.Fatal(err)
				}
			} else if !bytes.Equal(got.Bytes(), want) {
				t.Errorf("the transcript differs; -update rewrites it to:\n%s", &got)
			}
		})
	}
}
