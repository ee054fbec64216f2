-- Format 1 of the measurement database. Users hold such files, so this one never changes.
PRAGMA application_id = 1667790178;
PRAGMA user_version = 1;
CREATE TABLE timings (
    engine TEXT NOT NULL, task TEXT NOT NULL, algorithm TEXT NOT NULL,
    size INTEGER NOT NULL, bands INTEGER NOT NULL,
    setup_seconds REAL, seconds_per_position REAL,
    PRIMARY KEY (engine, task, algorithm, size, bands)) WITHOUT ROWID;
CREATE TABLE checks (
    engine TEXT NOT NULL, task TEXT NOT NULL, algorithm TEXT NOT NULL, error REAL NOT NULL,
    PRIMARY KEY (engine, task, algorithm)) WITHOUT ROWID;
INSERT INTO timings VALUES
    ('engine', 'task', 'winograd', 2, 1, 0.001, 2e-7),
    ('engine', 'task', 'im2col', 8, 1, NULL, NULL),
    ('engine', 'task', 'im2col', 1, 4, 0.0, 1e-6);
INSERT INTO checks VALUES ('engine', 'task', 'winograd', 1e-6), ('engine', 'task', 'direct', 9e999);
